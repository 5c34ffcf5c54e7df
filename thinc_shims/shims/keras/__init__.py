"""Keras 3 models, on any of the backends of Keras."""
