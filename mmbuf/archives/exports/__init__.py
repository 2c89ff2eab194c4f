"""mmbuf's own HDF5 files, in each layout, alone or inside a pickle."""
