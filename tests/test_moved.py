"""The old places of classes and functions, by which earlier releases' pickles name them."""

import importlib
import pickle

import pytest

import thinc_shims as ts
from thinc_shims._moved import MOVED

# The public functions and classes of release 380a648, by their `__module__` there.
RELEASED = {
    "errors": "LoadError MissingFrameworkError ShimError",
    "exporting.archive": "ExportArchive export",
    "exporting.signature": "signature",
    "hosts.hosting": "as_jax as_keras as_paddle as_torch",
    "hosts.pylayer": "PyLayer",
    "layers.compat": (
        "PyTorchRNNWrapper PyTorchWrapper PyTorchWrapper_v2 PyTorchWrapper_v3 TensorFlowWrapper"
        " TorchScriptWrapper_v1 keras_subclass maybe_handshake_model "
        "pytorch_to_torchscript_wrapper tensorflow2xp torch2xp xp2tensorflow xp2torch"
    ),
    "layers.sequences": "wrap_sequences",
    "layers.wrapper": "JaxWrapper PaddleWrapper wrap",
    "optimizers.stock": "Adam RAdam SGD",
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


def unpickled(module, name):
    """Load a pickle that holds only a reference, as pickle writes a class or a function."""
    return pickle.loads(f"cthinc_shims.{module}\n{name}\n.".encode())


@pytest.mark.parametrize("module", RELEASED)
def test_a_public_name_that_the_release_pickled_is_the_public_name_of_today(module):
    for name in RELEASED[module].split():
        assert unpickled(module, name) is getattr(ts, name)


@pytest.mark.parametrize("old", MOVED)
def test_each_moved_name_resolves(old):
    home, renamed = MOVED[old]
    module = importlib.import_module(f"thinc_shims.{home}")
    own = {k: x for k, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__}
    assert own
    for name in own.keys() - renamed.keys():
        assert unpickled(old, name) is own[name]
    for name, target in renamed.items():
        other, _, new_name = target.rpartition(":")
        place = importlib.import_module(f"thinc_shims.{other or home}")
        assert unpickled(old, name) is getattr(place, new_name)


def test_a_name_or_a_module_that_never_was_is_still_missing():
    with pytest.raises(AttributeError, match="Nothing"):
        unpickled("shims.named", "Nothing")
    with pytest.raises(ModuleNotFoundError):
        unpickled("training.nothing", "Checkpoint")
