"""Flat buffers, and the optimizer step over them."""
