"""Without any one of Paddle's private names, only speed or one feature is lost."""

import re
import tempfile

import numpy
import paddle
import pytest
from paddle import nn
from thinc.api import SGD, Adam, Linear

import thinc_shims as ts
from tests.kits import paddle_kit as kit
from tests.private_api import declared, removed
from tests.pylayer.ops import Reverse
from tests.reference import close, in_new_process, layer_weights, native, random, same, train
from thinc_shims.frameworks.paddle import _compat, tensors
from thinc_shims.frameworks.paddle.onnx import to_onnx
from thinc_shims.frameworks.paddle.runtime import RUNTIME

from .models import Decorated, at_home, check_backprop

pytestmark = pytest.mark.filterwarnings("ignore:This version of paddle has no")

NAMES = declared(_compat)
PAIRS, X, DY = layer_weights(4, 5, 3), random(8, 4), random(8, 3)


def check_ordinary_model():
    reference = train(native(PAIRS), Adam(0.1), 3)
    for optimizer in (Adam(0.1), ts.Adam(0.1)):
        model = train(ts.wrap(kit.dense(PAIRS)).initialize(X), optimizer, 3)
        close(ts.parameters(model)["0.weight"].T, reference.layers[0].get_param("W"))
        loaded = ts.wrap(kit.dense(PAIRS)).from_bytes(model.to_bytes())
        close(loaded.predict(X), reference.predict(X))


def memory():
    """Check a pending backprop, half precision, a tensor without a value, and views."""
    expected = at_home(kit.dense(PAIRS), X, DY)
    model = ts.wrap(kit.dense(PAIRS))
    _, pending = model.begin_update(X)
    check_backprop(train(model, SGD(0.1)), pending, DY, expected)
    half = ts.wrap(kit.custom(lambda _, layer, X: X * layer.W, "bfloat16", W=X[0]))
    assert not same(ts.parameters(half), ts.parameters(train(half, SGD(0.1))))
    assert "_dropout_state" not in ts.wrap(nn.LSTM(4, 3)).shims[0].weights.paths
    tensor = paddle.zeros([2])
    for _ in range(3):
        tensors.to_array(tensor)[...] += 1
        tensors.assign(tensor, tensors.value_of(tensor))
    assert tensor.tolist() == [3, 3]


def variables():
    layer = nn.Sequential(nn.BatchNorm1D(4, bias_attr=False), nn.Linear(4, 4, bias_attr=False))
    layer.register_buffer("cache", paddle.ones([1]), persistable=False)
    layer.register_buffer("count", paddle.ones([1]))
    backend = ts.wrap(layer).shims[0].backend
    layer.append(nn.Linear(4, 4, bias_attr=False))
    assert {path: kind for path, _, kind in backend.variables()} == {
        **dict.fromkeys(["count", "0._mean", "0._variance"], "buffer"),
        **dict.fromkeys(["0.weight", "1.weight", "2.weight"], "trainable"),
        "cache": "transient",
    }
    backend.tie("2.weight", layer[1].weight)
    assert layer[2].weight is layer[1].weight


def guards():
    with pytest.raises(ts.ShimError, match="empty input"):
        ts.wrap(nn.LSTM(4, 3)).predict(numpy.zeros((2, 0, 4), "f"))
    model = ts.wrap(kit.embedding(X))
    with pytest.raises(ts.ShimError, match="range 0 to 7"):
        model.predict(numpy.array([-1]))
    model.begin_update(numpy.array([0, 0]))[1](X[:2])
    close(ts.gradients(model)["weight"][0], X[0] + X[1])


def own_eval():
    class Custom(nn.Dropout):
        def eval(self):
            return super().eval()

    layer = Custom(0.5)
    close(ts.wrap(layer).predict(X), X)
    assert layer.training
    layer.train()  # This puts Paddle's global mode back.


def fork():
    assert not RUNTIME.survive_fork(ts.wrap(nn.Linear(4, 3)).shims[0].backend)


def host():
    ts.as_paddle(Linear(3, 4).initialize())


def static():
    layer = Decorated()
    model = ts.wrap(layer)
    assert model.shims[0].backend.contents.is_static
    close(model.predict(X), paddle.tanh(layer.first(paddle.to_tensor(X))).numpy())


def copy_static():
    ts.wrap(paddle.jit.to_static(nn.Linear(4, 3), full_graph=True)).copy()


def loaded():
    layer = nn.Linear(4, 3)
    expected = layer(paddle.to_tensor(X)).numpy()
    with tempfile.TemporaryDirectory() as folder:
        paddle.jit.save(layer, f"{folder}/net", [paddle.static.InputSpec([None, None, 4])])
        model = ts.wrap_sequences(paddle.jit.load(f"{folder}/net"))
    close(model.predict([X])[0], expected)
    with pytest.raises(ts.ShimError, match="Load it again"):
        model.copy()


def pylayer():
    _compat.never_translate("/no/such/folder/")  # As the import of `pylayer.py` does.
    tensor = paddle.to_tensor(X, stop_gradient=False)
    Reverse.apply(tensor).sum().backward()
    assert (tensor.grad < 0).all()


def static_pylayer():
    def reverse(x):
        return Reverse.apply(x)

    paddle.jit.to_static(reverse, full_graph=True)(paddle.to_tensor(X, stop_gradient=False))


def export():
    model = to_onnx(nn.Linear(4, 3), [("X", "float32", ["rows", 4])])
    assert {tensor.name for tensor in model.graph.initializer} == {"weight", "bias"}


def checkpoint():
    optimizer = paddle.optimizer.Adam(parameters=nn.Linear(4, 3).parameters())
    with tempfile.TemporaryDirectory() as folder:
        ts.Checkpoint(optimizer=optimizer).save(f"{folder}/run.h5")
        ts.Checkpoint(optimizer=optimizer).restore(f"{folder}/run.h5")


# These check their own results.
SURVIVES = {
    "IS_INITIALIZED": memory,
    "GIVE_MEMORY": memory,
    "_CONSTRUCT": memory,
    "_SHARE": memory,
    "_TO_DLPACK": memory,
    "_SUBLAYERS": variables,
    "_PARAMETERS": variables,
    "_BUFFERS": variables,
    "_UNSAVED": variables,
    "_STATE_HOOKS": check_ordinary_model,
    "BATCH_NORM": variables,
    "RECURRENT": guards,
    "_SPARSE": guards,
    "_HOOKS": guards,
    "_HOOK_FLAGS": guards,
    "_TRACER": own_eval,
    "_GLOBAL_MODE": own_eval,
    "_SET_THREADS": fork,
    "_STATIC_CLASS": static,
    "_LOADED_CLASS": loaded,
    "_SKIP_FILES": pylayer,
    "_SET_TRANSLATOR": pylayer,
    "_LABEL": export,
    "_CALL": export,
}
REFUSED = {
    "_FROM_TENSOR": host,
    "_PARAMETERS": host,
    "_BUFFERS": host,
    "_PROGRAMS": static,
    "_FRAMES": static,
    "_GRAPHS": static,
    "_FRAME_CACHE": static,
    "_GRAPH_CACHE": static,
    "_FUNCTION": copy_static,
    "_SPECS": copy_static,
    "_OPTIONS": copy_static,
    "_METHOD_NAME": copy_static,
    "_INSTANCE": copy_static,
    "_LOADED_SPECS": loaded,
    "_LOAD": static_pylayer,
    "_CONVERT": static_pylayer,
    "_CONTEXT": static_pylayer,
    "_VALUE_DICT": export,
    "_VALUE_SET": export,
    "ACCUMULATORS": checkpoint,
    "MASTERS": checkpoint,
    "UNAPPLIED_STATE": checkpoint,
    "_GROUPS": checkpoint,
    "_HAVE_STATE": checkpoint,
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


@pytest.mark.processes
def test_the_folder_imports_and_trains_after_the_names_are_really_deleted():
    code = """
        import importlib, sys
        import paddle
        from paddle.base import core
        from paddle.jit import dy2static, pir_translated_layer

        del core.DenseTensor._share_data_with
        del core.set_num_threads, core.eval_frame_skip_file_prefix
        del paddle.nn.layer.rnn.RNNBase, paddle.nn.layer.norm._BatchNormBase
        del pir_translated_layer.PirTranslatedLayer, paddle.base.framework.name_struct
        del dy2static.Ld, dy2static.py_layer.StaticPyLayerContext
        del paddle.autograd.backward_utils.ValueDict, paddle.autograd.backward_utils.ValueSet
        sys.modules["paddle.jit.sot.symbolic.compile_cache"] = None
        assert "thinc_shims.frameworks.paddle._compat" not in sys.modules
        for file in ("runtime", "host", "pylayer", "tracer", "export"):
            importlib.import_module(f"thinc_shims.frameworks.paddle.{file}")

        from tests.frameworks.paddle import test_compat as tests

        for check in (tests.check_ordinary_model, tests.memory, tests.variables, tests.pylayer):
            check()
    """
    in_new_process(code)
