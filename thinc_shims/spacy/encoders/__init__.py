"""One reference encoder in each framework: residual convolutions over the real tokens."""
