"""The formats that are one HDF5 file."""
