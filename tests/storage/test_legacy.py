import gc
import io

import numpy as np
import pytest
import srsly
import torch
from thinc.shims import PyTorchShim, TorchScriptShim

from tests.data import SHARED_DATA, needs_shared_data
from thinc_shims.errors import LoadError
from thinc_shims.storage.legacy import KerasH5, KerasWeights, TorchScript, TorchState, read_legacy


def test_thincs_torch_shim_is_recognised():
    module = torch.nn.Linear(2, 3)
    found = read_legacy(PyTorchShim(module, config={"width": 3}).to_bytes())
    assert isinstance(found, TorchState)
    assert found.config["width"] == 3
    assert torch.equal(torch.load(io.BytesIO(found.state))["weight"], module.weight)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_thincs_torchscript_shim_is_recognised():
    module = torch.jit.script(torch.nn.Linear(2, 3))
    found = read_legacy(bytearray(TorchScriptShim(module).to_bytes()))
    assert isinstance(found, TorchScript)
    assert torch.equal(torch.jit.load(io.BytesIO(found.program)).weight, module.weight)


@needs_shared_data
def test_both_forms_of_thincs_tensorflow_shim_are_recognised():
    def payload(name):
        return srsly.read_msgpack(SHARED_DATA / "keras2" / name)["shims"][0][0]

    assert isinstance(read_legacy(payload("thinc_sequential.bin")), KerasH5)
    found = read_legacy(payload("thinc_subclass.bin"))
    assert found.name == "two_dense.v1"
    assert [weight.shape for weight in found.weights] == [(4, 6), (6,), (6, 3), (3,)]


def test_scalar_weights_become_arrays():
    found = read_legacy(("net.v1", [np.float32(2)]))
    assert isinstance(found, KerasWeights)
    assert isinstance(found.weights[0], np.ndarray)


def with_array(dtype, kind=b""):
    array = {b"nd": True, b"type": dtype, b"kind": kind, b"shape": [1], b"data": bytes(8)}
    return srsly.msgpack_dumps({"config": {"x": array}, "state": b""})


@pytest.mark.parametrize(
    "data",
    [
        None,
        "text",
        b"",
        b"\x91" * 5000,
        b"\xdd\xff\xff\xff\xff",
        ("net.v1", [np.array([None])]),
        ("net.v1", ["text"]),
        srsly.msgpack_dumps({"config": {}, "state": 3}),
        with_array("|O"),
        with_array([["field", "|O"]], b"V"),
        with_array("(,"),
    ],
    ids=lambda data: repr(data)[-20:],
)
def test_anything_else_is_refused(data):
    with pytest.raises(LoadError):
        read_legacy(data)
    assert gc.isenabled()


def test_a_whole_model_is_told_from_a_shim():
    with pytest.raises(LoadError, match="whole Thinc model"):
        read_legacy(srsly.msgpack_dumps({"nodes": [], "attrs": [], "params": [], "shims": []}))
