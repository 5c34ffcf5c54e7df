"""The backend for Paddle."""

from .layer import PaddleBackend
from .tensors import gpu_count as gpu_count

BACKENDS = (PaddleBackend,)
