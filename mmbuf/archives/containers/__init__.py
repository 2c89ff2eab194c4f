"""HDF5, npy and pickle, whatever they hold, read and written in bounded memory."""
