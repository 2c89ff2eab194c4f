"""One module for each format of archive. Each has a `read`, which `detect.py` tries in turn."""
