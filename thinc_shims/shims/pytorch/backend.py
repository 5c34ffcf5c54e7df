"""The backends for PyTorch, the most particular first."""

from .exported import ExportedBackend
from .module import TorchBackend
from .script import TorchScriptBackend

BACKENDS = (TorchScriptBackend, ExportedBackend, TorchBackend)
