"""Any framework's model as a Thinc layer."""

import importlib
import os
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Or the first of these frameworks to use a GPU takes most of its memory. Each reads its variable
# when it makes its first array, which is before a model is wrapped.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

if TYPE_CHECKING:
    from . import registry as registry
    from .errors import LoadError as LoadError
    from .errors import MissingFrameworkError as MissingFrameworkError
    from .errors import ShimError as ShimError
    from .exporting.archive import ExportArchive as ExportArchive
    from .exporting.archive import export as export
    from .exporting.signature import signature as signature
    from .hosts.hosting import as_jax as as_jax
    from .hosts.hosting import as_keras as as_keras
    from .hosts.hosting import as_paddle as as_paddle
    from .hosts.hosting import as_torch as as_torch
    from .hosts.pylayer import PyLayer as PyLayer
    from .layers.compat import PyTorchRNNWrapper as PyTorchRNNWrapper
    from .layers.compat import PyTorchWrapper as PyTorchWrapper
    from .layers.compat import PyTorchWrapper_v2 as PyTorchWrapper_v2
    from .layers.compat import PyTorchWrapper_v3 as PyTorchWrapper_v3
    from .layers.compat import TensorFlowWrapper as TensorFlowWrapper
    from .layers.compat import TorchScriptWrapper_v1 as TorchScriptWrapper_v1
    from .layers.compat import keras_subclass as keras_subclass
    from .layers.compat import maybe_handshake_model as maybe_handshake_model
    from .layers.compat import pytorch_to_torchscript_wrapper as pytorch_to_torchscript_wrapper
    from .layers.compat import tensorflow2xp as tensorflow2xp
    from .layers.compat import torch2xp as torch2xp
    from .layers.compat import xp2tensorflow as xp2tensorflow
    from .layers.compat import xp2torch as xp2torch
    from .layers.sequences import wrap_sequences as wrap_sequences
    from .layers.wrapper import JaxWrapper as JaxWrapper
    from .layers.wrapper import PaddleWrapper as PaddleWrapper
    from .layers.wrapper import wrap as wrap
    from .optimizers.stock import SGD as SGD
    from .optimizers.stock import Adam as Adam
    from .optimizers.stock import RAdam as RAdam
    from .registry.names import keras_model_fns as keras_model_fns
    from .registry.recipes import register as register
    from .shims.backend import Backend as Backend
    from .shims.lookup import load_keras as load_keras
    from .shims.named import JaxShim as JaxShim
    from .shims.named import PaddleShim as PaddleShim
    from .shims.named import PyTorchShim as PyTorchShim
    from .shims.named import TensorFlowShim as TensorFlowShim
    from .training.checkpoint import Checkpoint as Checkpoint
    from .training.manager import CheckpointManager as CheckpointManager
    from .training.parallel import DataParallel as DataParallel
    from .training.seeding import fix_random_seed as fix_random_seed
    from .training.state import gradients as gradients
    from .training.state import parameters as parameters

# Resolved on first use, because importing Thinc imports torch.
_EXPORTS = {
    "errors": "LoadError MissingFrameworkError ShimError",
    "exporting.archive": "ExportArchive export",
    "exporting.signature": "signature",
    "hosts.hosting": "as_jax as_keras as_paddle as_torch",
    "hosts.pylayer": "PyLayer",
    "layers.compat": (
        "PyTorchRNNWrapper PyTorchWrapper PyTorchWrapper_v2 PyTorchWrapper_v3 TensorFlowWrapper "
        "TorchScriptWrapper_v1 keras_subclass maybe_handshake_model "
        "pytorch_to_torchscript_wrapper tensorflow2xp torch2xp xp2tensorflow xp2torch"
    ),
    "layers.sequences": "wrap_sequences",
    "layers.wrapper": "JaxWrapper PaddleWrapper wrap",
    "optimizers.stock": "Adam RAdam SGD",
    "registry.names": "keras_model_fns",
    "registry.recipes": "register",
    "shims.backend": "Backend",
    "shims.lookup": "load_keras",
    "shims.named": "JaxShim PaddleShim PyTorchShim TensorFlowShim",
    "training.checkpoint": "Checkpoint",
    "training.manager": "CheckpointManager",
    "training.parallel": "DataParallel",
    "training.seeding": "fix_random_seed",
    "training.state": "gradients parameters",
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names.split()}

if not TYPE_CHECKING:  # Type checkers should see the imports above, and no other names.
    __all__ = sorted([*_MODULES, "registry"])

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_MODULES.get(name, name)}")
        value = globals()[name] = getattr(module, name) if name in _MODULES else module
        return value

    def __dir__() -> list[str]:
        return list(__all__)
