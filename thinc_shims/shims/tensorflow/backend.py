"""The backends for TensorFlow's own models."""

from .module import ModuleBackend
from .saved_model import SavedModelBackend

BACKENDS = (ModuleBackend, SavedModelBackend)
