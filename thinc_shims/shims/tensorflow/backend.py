"""Plain TensorFlow modules."""

BACKENDS = ()
