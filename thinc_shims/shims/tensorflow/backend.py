"""The backends for TensorFlow's own models."""

from .module import ModuleBackend
from .saved_model import SavedModelBackend
from .tensors import gpu_count as gpu_count

BACKENDS = (ModuleBackend, SavedModelBackend)
