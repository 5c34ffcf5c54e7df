"""Any framework's model as a Thinc layer."""

import importlib
import importlib.util
import os
from typing import TYPE_CHECKING, Any

from . import _moved, framework

__version__ = "0.1.0"

_moved.install()

# onnxruntime reads this when it is imported. Its telemetry would send events to Microsoft, from
# a thread for which a forked child waits for ever when it exits.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Otherwise the first framework to use a GPU takes most of its memory. Each reads its variable
# when it makes its first array, which is before a model is wrapped.
if importlib.util.find_spec("cupy") is not None:
    for _framework in framework.all_frameworks():
        for _variable in _framework.environment.items():
            os.environ.setdefault(*_variable)

for _framework in framework.imported_frameworks():
    _framework.when_imported()

if TYPE_CHECKING:
    from . import registry as registry
    from .backend.contract import Backend as Backend
    from .checkpoint.checkpoint import Checkpoint as Checkpoint
    from .checkpoint.manager import CheckpointManager as CheckpointManager
    from .distributed.parallel import DataParallel as DataParallel
    from .errors import LoadError as LoadError
    from .errors import MissingFrameworkError as MissingFrameworkError
    from .errors import ShimError as ShimError
    from .exporting.archive import ExportArchive as ExportArchive
    from .exporting.archive import export as export
    from .finetuning.clipping import clip_grad_norm as clip_grad_norm
    from .finetuning.groups import freeze as freeze
    from .finetuning.groups import param_group as param_group
    from .finetuning.groups import unfreeze as unfreeze
    from .finetuning.state import load_state_dict as load_state_dict
    from .finetuning.state import state_dict as state_dict
    from .frameworks.jax.api import JaxShim as JaxShim
    from .frameworks.jax.api import JaxWrapper as JaxWrapper
    from .frameworks.jax.api import as_jax as as_jax
    from .frameworks.keras.api import TensorFlowWrapper as TensorFlowWrapper
    from .frameworks.keras.api import as_keras as as_keras
    from .frameworks.keras.api import keras_subclass as keras_subclass
    from .frameworks.keras.api import load_keras as load_keras
    from .frameworks.keras.api import maybe_handshake_model as maybe_handshake_model
    from .frameworks.paddle.api import PaddleShim as PaddleShim
    from .frameworks.paddle.api import PaddleWrapper as PaddleWrapper
    from .frameworks.paddle.api import as_paddle as as_paddle
    from .frameworks.tensorflow.api import TensorFlowShim as TensorFlowShim
    from .frameworks.tensorflow.api import tensorflow2xp as tensorflow2xp
    from .frameworks.tensorflow.api import xp2tensorflow as xp2tensorflow
    from .frameworks.torch.api import PyTorchRNNWrapper as PyTorchRNNWrapper
    from .frameworks.torch.api import PyTorchShim as PyTorchShim
    from .frameworks.torch.api import PyTorchWrapper as PyTorchWrapper
    from .frameworks.torch.api import PyTorchWrapper_v2 as PyTorchWrapper_v2
    from .frameworks.torch.api import PyTorchWrapper_v3 as PyTorchWrapper_v3
    from .frameworks.torch.api import TorchScriptWrapper_v1 as TorchScriptWrapper_v1
    from .frameworks.torch.api import as_torch as as_torch
    from .frameworks.torch.api import (
        pytorch_to_torchscript_wrapper as pytorch_to_torchscript_wrapper,
    )
    from .frameworks.torch.api import torch2xp as torch2xp
    from .frameworks.torch.api import xp2torch as xp2torch
    from .layers.sequences import wrap_sequences as wrap_sequences
    from .layers.wrapper import wrap as wrap
    from .optimizers.stock import SGD as SGD
    from .optimizers.stock import Adam as Adam
    from .optimizers.stock import RAdam as RAdam
    from .pylayer.pylayer import PyLayer as PyLayer
    from .registry.names import keras_model_fns as keras_model_fns
    from .registry.recipes import register as register
    from .rng import fix_random_seed as fix_random_seed
    from .signatures.describe import signature as signature
    from .tree import gradients as gradients
    from .tree import parameters as parameters

# These are resolved on first use, because importing Thinc imports torch.
_EXPORTS = {
    "backend.contract": "Backend",
    "checkpoint.checkpoint": "Checkpoint",
    "checkpoint.manager": "CheckpointManager",
    "distributed.parallel": "DataParallel",
    "errors": "LoadError MissingFrameworkError ShimError",
    "exporting.archive": "ExportArchive export",
    "finetuning.clipping": "clip_grad_norm",
    "finetuning.groups": "freeze param_group unfreeze",
    "finetuning.state": "load_state_dict state_dict",
    "frameworks.jax.api": "JaxShim JaxWrapper as_jax",
    "frameworks.keras.api": (
        "TensorFlowWrapper as_keras keras_subclass load_keras maybe_handshake_model"
    ),
    "frameworks.paddle.api": "PaddleShim PaddleWrapper as_paddle",
    "frameworks.tensorflow.api": "TensorFlowShim tensorflow2xp xp2tensorflow",
    "frameworks.torch.api": (
        "PyTorchRNNWrapper PyTorchShim PyTorchWrapper PyTorchWrapper_v2 PyTorchWrapper_v3 "
        "TorchScriptWrapper_v1 as_torch pytorch_to_torchscript_wrapper torch2xp xp2torch"
    ),
    "layers.sequences": "wrap_sequences",
    "layers.wrapper": "wrap",
    "optimizers.stock": "Adam RAdam SGD",
    "pylayer.pylayer": "PyLayer",
    "registry.names": "keras_model_fns",
    "registry.recipes": "register",
    "rng": "fix_random_seed",
    "signatures.describe": "signature",
    "tree": "gradients parameters",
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
