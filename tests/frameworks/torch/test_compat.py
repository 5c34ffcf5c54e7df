"""Without any one of torch's private names, only speed or one feature is lost."""

import copy
import functools
import pickle
import re
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from thinc.api import Adam, Linear, set_dropout_rate
from torch import nn

import thinc_shims as ts
from tests.exporting.covered import items
from tests.kits import exported_kit, torch_kit
from tests.private_api import declared, removed
from tests.pylayer.ops import Reverse
from tests.reference import close, in_new_process, layer_weights, native, random, train
from thinc_shims.frameworks.torch import _compat, runtime

pytestmark = pytest.mark.filterwarnings("ignore:This version of torch has no")

NAMES = declared(_compat)
PAIRS, X = layer_weights(4, 5, 3), random(8, 4)


def check_ordinary_model():
    reference = train(native(PAIRS), Adam(0.1), 3)
    for optimizer in (Adam(0.1), ts.Adam(0.1)):
        model = train(ts.wrap(torch_kit.dense(PAIRS)).initialize(X), optimizer, 3)
        close(ts.parameters(model)["0.weight"], reference.layers[0].get_param("W"))
        loaded = ts.wrap(torch_kit.dense(PAIRS)).from_bytes(model.to_bytes())
        close(loaded.predict(X), reference.predict(X))


def variables():
    module = nn.Sequential(nn.BatchNorm1d(4, affine=False))
    module.register_buffer("cache", torch.ones(1), persistent=False)
    backend = ts.wrap(module).copy().shims[0].backend
    backend.module.append(nn.Linear(4, 3, bias=False))
    assert {path: kind for path, _, kind in backend.variables()} == {
        "cache": "transient",
        "0.running_mean": "buffer",
        "0.running_var": "buffer",
        "0.num_batches_tracked": "buffer",
        "1.weight": "trainable",
    }


def dropout():
    module = nn.Sequential(nn.Dropout(0.5), nn.AlphaDropout(0.5))
    close(set_dropout_rate(ts.wrap(module, dropout=0.5), 0.0).begin_update(X)[0], X)


def multiply():
    tensors = [torch.ones(2), torch.ones(())]
    _compat.multiply_all(tensors, 3.0)
    assert all((tensor == 3).all() for tensor in tensors)


def sparse_terms():
    indices, values = _compat.sparse_terms(torch.tensor([0.0, 2.0]).to_sparse())
    assert (indices.tolist(), values.tolist()) == ([[1]], [2.0])


def stream():
    with mock.patch("torch.cuda.current_stream", lambda _: SimpleNamespace(cuda_stream=7)):
        assert _compat.stream_address(0) == 7


def threads():
    calls = []
    runtime.share(lambda: calls.append(1), 2)
    assert calls


def host():
    model, tensor = Linear(3, 4).initialize(), torch.tensor(X, requires_grad=True)
    Y = ts.as_torch(model)(tensor)
    Y.sum().backward(retain_graph=True)
    Y.sum().backward()
    close(tensor.grad[0].numpy(), 2 * model.get_param("W").sum(0))


def pylayer():
    Reverse.apply(torch.ones(2, requires_grad=True)).sum().backward()


def compiled_pylayer():
    with mock.patch("torch.compiler.is_compiling", lambda: True):
        pylayer()


@functools.cache
def program():
    return exported_kit.Unregistered()


def train_program():
    train(ts.wrap(program()), Adam())


def copy_program():
    copy.deepcopy(ts.wrap(program()))


def copy_program_module():
    copy.deepcopy(ts.wrap(program().module()))


def signature():
    ts.signature(ts.wrap(nn.Linear(4, 3)), X)


def export(model, example):
    with tempfile.TemporaryDirectory() as folder:
        ts.export(model, Path(folder, "model.onnx"), example, "onnx")


def export_packing():
    export(ts.wrap_sequences(nn.GRU(4, 3)), items(2, 3))


def export_dense():
    export(ts.wrap(nn.Linear(4, 3)), X)


def hooks():
    module, calls = nn.Linear(4, 3), []
    ts.wrap(module).from_bytes(data := ts.wrap(nn.Linear(4, 3)).to_bytes())
    module.register_load_state_dict_post_hook(lambda *_: calls.append(1))
    ts.wrap(module).from_bytes(data)
    assert calls == [1]


def load_quantized(per_channel=False):
    quantization = torch.ao.quantization
    config = quantization.per_channel_dynamic_qconfig if per_channel else None
    module = quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 3)), config and {"": config})
    ts.wrap(module).from_bytes(ts.wrap(module).to_bytes())


def pickle_parametrized():
    pickle.loads(pickle.dumps(ts.wrap(nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)))))


# These check their own results.
SURVIVES = {
    "_MODULES": variables,
    "_PARAMETERS": variables,
    "_BUFFERS": variables,
    "_UNSAVED": variables,
    "_DROPOUT_BASE": dropout,
    "_SAVE_PRE_HOOKS": hooks,
    "_SAVE_HOOKS": hooks,
    "_LOAD_PRE_HOOKS": hooks,
    "_LOAD_HOOKS": hooks,
    "_MULTIPLY_ALL": multiply,
    "_RAW_INDICES": sparse_terms,
    "_RAW_VALUES": sparse_terms,
    "_RAW_STREAM": stream,
    "_LIBRARY": threads,
    "_IN_TRANSFORM": host,
    "_KEEPS_GRAPH": host,
    "_SAVING_HOOKS": host,
}
REFUSED = {
    "_PARAMETERS": host,
    "_BUFFERS": host,
    "_IN_TRANSFORM": compiled_pylayer,
    "_EMPTY_QUANTIZED": load_quantized,
    "_EMPTY_PER_CHANNEL": functools.partial(load_quantized, per_channel=True),
    "_INJECT_CLASS": pickle_parametrized,
    "_INJECT_PROPERTY": pickle_parametrized,
    "_VERSION": pylayer,
    "_LEAVES": train_program,
    "_SCHEMA": train_program,
    "_DISPATCH_MODE": signature,
    "_FLATTEN": train_program,
    "_INPUT_SPEC": train_program,
    "_KEEP_VERSIONS": train_program,
    "_STATE": copy_program,
    "_CONSTANTS": copy_program,
    "_CODEGEN": copy_program_module,
    "_OPERATOR": copy_program_module,
    "_HIGHER_ORDER": copy_program_module,
    "_KERNELS": export_packing,
    "_PACK": export_packing,
    "_UNPACK": export_packing,
    "_SYMBOL": export_dense,
}


def test_each_name_has_a_feature():
    assert SURVIVES.keys() | REFUSED.keys() == NAMES.keys()


@pytest.mark.parametrize("name", NAMES)
def test_an_ordinary_model_does_without(name):
    with removed(NAMES[name]):
        check_ordinary_model()


@pytest.mark.parametrize("name", SURVIVES)
def test_a_feature_warns_and_is_right_without(name):
    with removed(NAMES[name]), pytest.warns(UserWarning, match=re.escape(str(NAMES[name]))):
        SURVIVES[name]()


@pytest.mark.parametrize("name", REFUSED)
def test_a_feature_is_refused_without(name):
    with removed(NAMES[name]), pytest.raises(ts.ShimError, match=re.escape(str(NAMES[name]))):
        REFUSED[name]()


def test_a_recurrent_layer_that_packs_nothing_exports_without_the_packing_kernels():
    with removed(NAMES["_KERNELS"]):
        export(ts.wrap(nn.GRU(4, 3, batch_first=True)), random(2, 3, 4))


@pytest.mark.processes
def test_the_folder_imports_and_trains_after_the_names_are_really_deleted():
    code = """
        import importlib, sys
        import torch, torch._dynamo, torch.fx._pytree

        del torch._foreach_mul_, torch.autograd._unsafe_preserve_version_counter
        del torch._C._autograd._get_current_graph_task_keep_graph, torch.nn.utils.rnn._VF
        del torch.nn.modules.dropout._DropoutNd, torch.fx._pytree.tree_flatten_spec
        del torch.utils._python_dispatch.TorchDispatchMode
        assert "thinc_shims.frameworks.torch._compat" not in sys.modules
        for file in ("runtime", "host", "pylayer", "tracer", "legacy", "export_rnn"):
            importlib.import_module(f"thinc_shims.frameworks.torch.{file}")

        from tests.frameworks.torch import test_compat as tests

        for check in (tests.check_ordinary_model, tests.dropout, tests.multiply, tests.host):
            check()
    """
    in_new_process(code)
