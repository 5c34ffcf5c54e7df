"""The backends for PyTorch, the most particular first."""

from .module import TorchBackend
from .script import TorchScriptBackend

BACKENDS = (TorchScriptBackend, TorchBackend)
