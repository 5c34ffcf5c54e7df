"""A private name of JAX that is gone costs speed or one feature, and never the backend."""

import jax
import numpy
import onnx_ir
import pytest
from thinc.api import Adam

from tests.frameworks.without_private import check_ordinary_model, raises, warns
from tests.kits import jax_kit as kit
from tests.private_api import declared, removed
from tests.reference import close, in_new_process, layer_weights, native, random
from thinc_shims import JaxWrapper, PyLayer, ShimError, as_jax, export, gradients, parameters, wrap
from thinc_shims.frameworks.jax import _compat, host

X, PAIRS = random(5, 4), layer_weights(4, 3)
EXPECTED = native(PAIRS).predict(X)


def training(_):
    check_ordinary_model(kit)


def unused_weight(_):
    model = JaxWrapper(lambda params, X: X * params["used"], {"used": X, "unused": X})
    close(model.begin_update(X)[1](X), X * X)
    close(gradients(model)["used"], X * X)
    model.finish_update(Adam(0.1, L2=0.5))  # A gradient of zeros would let the weight decay.
    close(parameters(model)["unused"], X)


def to_onnx(folder):
    export(wrap(kit.dense(PAIRS)), folder / "model.onnx", X)


def hosting(_):
    hosted = as_jax(native(PAIRS))
    close(hosted(X), EXPECTED)
    dX = jax.grad(lambda X: hosted(X).sum())(X)
    close(dX, numpy.ones_like(EXPECTED) @ PAIRS[0][0])


def compiled_hosting(_):
    close(jax.jit(as_jax(native(PAIRS)))(X), EXPECTED)


class Square(PyLayer):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x * x

    @staticmethod
    def backward(ctx, dy):
        return 2 * ctx.x * dy


def pylayer(_):
    close(jax.grad(lambda X: Square.apply(X).sum())(X), 2 * X)
    try:
        jax.jit(Square.apply)(X)
    except ShimError as error:
        if "keeps a tensor in ctx.x" not in str(error):
            raise


FEATURES = {
    "BATCHED_DEVICE_PUT": warns(training),
    "SHAPED_ARRAY": warns(training),
    "_ELIMINATE": warns(unused_weight),
    "_TRACER": raises(hosting),
    "_CONCRETE_VALUE": raises(pylayer),
    "_REGISTER_LOWERING": raises(hosting),
    "_JVP_RULES": warns(hosting),
    "_BATCHING_RULES": warns(hosting),
    "_MODULE": raises(compiled_hosting),
    "_PARAMETERS": raises(compiled_hosting),
    "_FOR_EXPORT": raises(compiled_hosting),
    "BUFFER_CALLBACK": raises(compiled_hosting),
    "_CHECKPOINT_EFFECTS": warns(compiled_hosting),
    "_CALLBACK_EFFECT": warns(compiled_hosting),
}


@pytest.fixture(autouse=True)
def _no_cached_primitive():
    host._guard.cache_clear()
    yield
    host._guard.cache_clear()


@pytest.mark.filterwarnings("ignore:This version of")
@pytest.mark.parametrize("name", declared(_compat))
def test_a_missing_name_costs_speed_or_one_feature(name, tmp_path):
    private = getattr(_compat, name)
    with removed(private):
        FEATURES[name](private, tmp_path)
        check_ordinary_model(kit)


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_installed_version_lacks_no_name(tmp_path):
    assert FEATURES.keys() == declared(_compat).keys()
    for feature in {check.feature for check in FEATURES.values()}:
        feature(tmp_path)


def test_onnx_is_refused_without_dead_code_elimination(tmp_path):
    with removed(_compat._ELIMINATE):
        raises(to_onnx)(_compat._ELIMINATE, tmp_path)


def test_the_patch_of_onnx_shapes_is_undone_after_an_error():
    init, (size,) = onnx_ir.Shape.__init__, jax.export.symbolic_shape("n")
    with pytest.raises(KeyError), _compat.symbolic_onnx_shapes():
        assert onnx_ir.Shape([size, 2]) == onnx_ir.Shape(["n", 2])
        raise KeyError
    assert onnx_ir.Shape.__init__ is init


@pytest.mark.processes
def test_the_backend_runs_when_the_names_are_really_deleted():
    in_new_process("""
        import sys
        import jax, pytest
        from flax import linen, nnx
        from jax.interpreters import ad, batching, mlir, partial_eval
        from jaxlib import xla_client

        del jax.core.ShapedArray, partial_eval.dce_jaxpr, mlir.register_lowering
        del ad.primitive_jvps, batching.fancy_primitive_batchers
        # JAX's own code keeps the modules that it has imported.
        sys.modules["jaxlib.xla_client"] = sys.modules["jax.experimental.buffer_callback"] = None

        from tests.frameworks.without_private import check_ordinary_model
        from tests.kits import jax_kit
        from thinc_shims.frameworks.jax import export, host, pylayer, tracer

        with pytest.warns(UserWarning, match="This version of jax"):
            check_ordinary_model(jax_kit)
    """)
