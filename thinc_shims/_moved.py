"""The present homes of the classes and functions that the pickles of earlier releases name.

A pickle holds the module and the name of each. When you move or rename one that a model, an
optimizer, a host or a pending backprop refers to, add its old place here.
"""

import functools
import importlib
import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# This maps each old module to its new one, and to the names that changed or went elsewhere.
MOVED: dict[str, tuple[str, dict[str, str]]] = {
    "exporting.signature": ("signatures.describe", {}),
    "exporting.signatures.description": ("signatures.signature", {}),
    "exporting.signatures.nesting": ("signatures.nesting", {}),
    "exporting.signatures.specs": ("signatures.specs", {}),
    "hosts.custom.layer": ("pylayer.layer", {}),
    "hosts.guest": ("hosting.guest", {}),
    "hosts.hosting": (
        "frameworks.torch.api",
        {
            "as_jax": "frameworks.jax.api:as_jax",
            "as_keras": "frameworks.keras.api:as_keras",
            "as_paddle": "frameworks.paddle.api:as_paddle",
        },
    ),
    "hosts.in_jax": ("frameworks.jax.host", {}),
    "hosts.in_keras": ("frameworks.keras.host", {}),
    "hosts.in_paddle": ("frameworks.paddle.host", {}),
    "hosts.in_torch": ("frameworks.torch.host", {}),
    "hosts.pylayer": ("pylayer.pylayer", {}),
    "hosts.shapes": ("hosting.shapes", {"Shapes": "OutputShapes"}),
    "layers.compat": (
        "frameworks.torch.api",
        {
            "TensorFlowWrapper": "frameworks.keras.api:TensorFlowWrapper",
            "keras_subclass": "frameworks.keras.api:keras_subclass",
            "maybe_handshake_model": "frameworks.keras.api:maybe_handshake_model",
            "tensorflow2xp": "frameworks.tensorflow.api:tensorflow2xp",
            "xp2tensorflow": "frameworks.tensorflow.api:xp2tensorflow",
        },
    ),
    "layers.converters": ("frameworks.torch.api", {}),
    "layers.padding": ("layers.padding", {"Layout": "Padding"}),
    "layers.wrapper": (
        "frameworks.jax.api",
        {"PaddleWrapper": "frameworks.paddle.api:PaddleWrapper"},
    ),
    "shims.backend": ("backend.contract", {}),
    "shims.blame": ("shims.error_context", {"Blame": "ErrorContext"}),
    "shims.identity": ("shims.slots", {"Owner": "KeyId"}),
    "shims.jax.function": ("frameworks.jax.backend", {}),
    "shims.jax.linen": ("frameworks.jax.linen", {}),
    "shims.jax.native": ("frameworks.jax.backend", {}),
    "shims.jax.nnx": ("frameworks.jax.nnx", {}),
    "shims.jax.trees": ("frameworks.jax.trees", {"Leaf": "LeafVariable", "Tree": "ParamTree"}),
    "shims.keras.copying": ("frameworks.keras.pickling", {}),
    "shims.keras.keras2_layers": ("frameworks.keras.keras2_layers", {}),
    "shims.keras.on_jax": ("frameworks.keras.on_jax", {}),
    "shims.keras.on_tensorflow": ("frameworks.keras.on_tensorflow", {}),
    "shims.keras.on_torch": ("frameworks.keras.on_torch", {}),
    "shims.lookup": ("frameworks.keras.api", {}),
    "shims.named": (
        "frameworks.torch.api",
        {
            "JaxShim": "frameworks.jax.api:JaxShim",
            "PaddleShim": "frameworks.paddle.api:PaddleShim",
            "TensorFlowShim": "frameworks.tensorflow.api:TensorFlowShim",
        },
    ),
    "shims.packing": ("backend.pickling", {"Rules": "PickleRules", "_unpack": "unpickle"}),
    "shims.paddle.copying": ("frameworks.paddle.pickling", {}),
    "shims.paddle.layer": ("frameworks.paddle.backend", {}),
    "shims.paddle.static": ("frameworks.paddle.static", {"Programs": "ProgramCaches"}),
    "shims.pytorch.exported": ("frameworks.torch.exported", {}),
    "shims.pytorch.exported_copying": ("frameworks.torch.pickling", {}),
    "shims.pytorch.module": ("frameworks.torch.backend", {}),
    "shims.pytorch.script": ("frameworks.torch.backend", {}),
    "shims.scaling": ("shims.loss_scale", {}),
    "shims.signatures": ("backend.trace_cache", {"Recent": "BoundedCache"}),
    "shims.tensorflow.copying": ("frameworks.tensorflow.pickling", {}),
    "shims.tensorflow.module": ("frameworks.tensorflow.backend", {}),
    "shims.tensorflow.reducing": ("frameworks.tensorflow.pickling", {}),
    "shims.tensorflow.saved_model": ("frameworks.tensorflow.saved_model", {}),
    "spacy.windows": ("layers.windows", {}),
    "structures": ("pytree", {"Gap": "Placeholder", "is_gap": "is_placeholder"}),
    "training.checkpoint": ("checkpoint.checkpoint", {}),
    "training.graph.deferring": ("checkpoint.deferred_restore", {}),
    "training.graph.schedules": ("checkpoint.schedules", {"Tape": "ScheduleRecorder"}),
    "training.manager": ("checkpoint.manager", {}),
    "training.parallel": ("distributed.parallel", {}),
    "training.seeding": ("rng", {}),
    "training.state": ("tree", {}),
}

_PREFIX = f"{__package__}."


def find(module: str, name: str) -> Any:
    """Return what an earlier release had under this name in this module.

    A module that still exists, and has lost a name, uses this as its `__getattr__`.
    """
    home, renamed = MOVED.get(module.removeprefix(_PREFIX), ("", {}))
    other, _, new_name = renamed.get(name, name).rpartition(":")
    if home and not name.startswith("__"):
        found = vars(importlib.import_module(_PREFIX + (other or home)))
        if new_name in found:
            return found[new_name]
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An importer that gives each old module, and each package above it, a stand-in.

    The stand-in's `__getattr__` calls `find`.
    """

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if not any(f"{_PREFIX}{old}.".startswith(f"{fullname}.") for old in MOVED):
            return None
        return ModuleSpec(fullname, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(find, module.__name__)


def install() -> None:
    """Add the finder behind Python's own, so that it is asked only for modules that are gone."""
    sys.meta_path.append(_Finder())
