"""What runs on TensorFlow."""
