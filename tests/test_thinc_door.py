"""Without any one of Thinc's private names, only the features that need it are lost."""

import re
import tempfile

import pytest
import torch
from thinc.api import Adam, PyTorchWrapper, chain

import thinc_shims as ts
from tests.kits import torch_kit
from tests.private_api import declared, removed
from tests.reference import close, layer_weights, native, random, train
from thinc_shims import _thinc

PRIVATE = declared(_thinc)
X = random(5, 4)


def mixed(seed=0, first=lambda pairs: ts.wrap(torch_kit.dense(pairs))):
    return chain(first(layer_weights(4, 6, 4, seed=seed)), native(layer_weights(4, 3, seed=seed)))


def check_training(model):
    twin = mixed(first=native)
    close(train(model, Adam(0.1), 3).predict(X), train(twin, Adam(0.1), 3).predict(X))


def naming(private):
    return rf"thinc has no {re.escape(repr(private))}, so {re.escape(private.cost)}"


@pytest.mark.filterwarnings("error:This version of")
@pytest.mark.parametrize("name", PRIVATE)
def test_an_ordinary_model_trains_and_goes_through_bytes(name):
    with removed(PRIVATE[name]):
        check_training(model := mixed())
        close(mixed(seed=1).from_bytes(model.to_bytes()).predict(X), model.predict(X))


def describe(model, _):
    ts.signature(model, X)


def export(model, folder):
    ts.export(model, folder / "model.onnx", X)


def host(model, _):
    ts.as_torch(model)


def parallelize(model, _):
    ts.DataParallel(model)


def copy_parallel(model, _):
    ts.DataParallel(model).copy()


def restore_over_gradients(model, folder):
    ts.Checkpoint(model=model).save(folder / "run.h5")
    (other := mixed()).begin_update(X)[1](random(5, 3))
    ts.Checkpoint(model=other).restore(folder / "run.h5")


REFUSED = [
    ("_FORWARD", describe),
    ("_FORWARD", export),
    ("_SERVER", host),
    ("_SERVER", describe),
    ("_VALUES", host),
    ("_GRADIENTS", host),
    ("_GRADIENTS", restore_over_gradients),
    ("_DIMS", parallelize),
    ("_DIMS", describe),
    ("_ATTRS", parallelize),
    ("_ATTRS", describe),
    ("_REFS", parallelize),
    ("_HAS_PARAMS", describe),
    ("_SHIMS", describe),
    ("_COPY", copy_parallel),
]


@pytest.mark.parametrize(("name", "use"), REFUSED)
def test_a_feature_that_needs_the_name_says_so_and_leaves_the_model_usable(name, use, tmp_path):
    model = mixed()
    with removed(private := PRIVATE[name]):
        with pytest.raises(ts.ShimError, match=naming(private)):
            use(model, tmp_path)
        check_training(model)


def backprop_in_a_host(model):
    x, (Y, backprop) = torch.tensor(X, requires_grad=True), mixed().begin_update(X)
    ts.as_torch(model)(x).sum().backward()
    close(x.grad.numpy(), backprop(Y * 0 + 1))


def copy(model):
    check_training(model.copy())


def move_to_a_missing_gpu(model):
    with pytest.raises(ts.ShimError, match="GPU"):
        model.layers[0].shims[0].to_device("gpu", 99)
    check_training(model)


def checkpoint_thincs_shim(_):
    saved, other = (mixed(seed, lambda x: PyTorchWrapper(torch_kit.dense(x))) for seed in (0, 1))
    with tempfile.TemporaryDirectory() as folder:
        ts.Checkpoint(model=saved).save(f"{folder}/run.h5")
        ts.Checkpoint(model=other).restore(f"{folder}/run.h5")
    close(other.predict(X), saved.predict(X))


WARNED = [
    ("_FORWARD", backprop_in_a_host),
    ("_COPY", copy),
    ("_TO_OPS", move_to_a_missing_gpu),
    *[(name, checkpoint_thincs_shim) for name in ("_SHIM_MODEL", "_SERIALIZE", "_DESERIALIZE")],
]


@pytest.mark.parametrize(("name", "use"), WARNED)
def test_a_feature_that_can_do_without_the_name_warns_once(name, use):
    with removed(private := PRIVATE[name]):
        with pytest.warns(UserWarning, match=naming(private)) as caught:
            use(mixed())
            use(mixed())
        assert sum(repr(private) in str(each.message) for each in caught) == 1


def test_each_declared_name_has_a_feature_here():
    assert {name for name, _ in REFUSED + WARNED} == PRIVATE.keys()
