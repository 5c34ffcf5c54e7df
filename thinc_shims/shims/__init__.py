"""The Backend contract, the one shim, and a backend for each framework."""
