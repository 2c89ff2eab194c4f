"""The chunks of HDF5 datasets, compressed and read outside HDF5."""
