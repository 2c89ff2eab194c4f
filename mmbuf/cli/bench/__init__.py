"""`mmbuf bench`: what a folder's disk does with a workload."""
