"""Stored formats: the HDF5 container, and readers of legacy files."""
