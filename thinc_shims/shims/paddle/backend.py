"""The backend for Paddle."""

from .layer import PaddleBackend

BACKENDS = (PaddleBackend,)
