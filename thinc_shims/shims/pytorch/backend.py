"""The backends for PyTorch, the most particular first."""

import torch

from .exported import ExportedBackend
from .module import TorchBackend
from .script import TorchScriptBackend

BACKENDS = (TorchScriptBackend, ExportedBackend, TorchBackend)

gpu_count = torch.cuda.device_count
