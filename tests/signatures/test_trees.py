import numpy
import pytest
import thinc.api
from thinc.api import Linear, Model, Relu, add, chain, noop, tuplify
from torch import nn

from tests.signatures.helpers import floats, gradient_paths, shapes
from tests.signatures.test_dimensions import Function
from thinc_shims import Checkpoint, DataParallel, ShimError, gradients, parameters, signature, wrap


def centring():
    """A native layer with a running mean, which works in place."""

    def forward(model, X, is_train):
        if is_train:
            model.attrs["mean"] += X.mean(axis=0)
            model.attrs["log"].append(len(X))
        X -= model.attrs["mean"]
        return X, lambda dY: dY

    return Model("centring", forward, attrs={"mean": numpy.zeros(4, "float32"), "log": []})


def test_a_native_layers_writes_are_seen_and_undone():
    model, X = chain(centring(), Linear(2, 4).initialize()), floats(3, 4)
    assert signature(model, X).buffers_to_mutate == {}
    found = signature(model, X, training=True)
    assert tuple(found.buffers_to_mutate.values()) == found.buffers == ("0/attrs.mean",)
    assert list(found.user_inputs_to_mutate.values()) == ["input"]
    assert list(signature(model, X).user_inputs_to_mutate.values()) == ["input"]
    assert not model.layers[0].attrs["mean"].any() and not model.layers[0].attrs["log"]
    assert not model.layers[1].has_grad("W")
    numpy.testing.assert_array_equal(X, floats(3, 4))


def test_only_a_write_to_the_trees_own_input_is_an_input_mutation():
    relu, linear = wrap(nn.ReLU(inplace=True)), wrap(nn.Linear(4, 4))
    assert signature(chain(relu, linear), abs(floats(3, 4))).user_inputs_to_mutate
    assert not signature(chain(linear, relu), floats(3, 4)).user_inputs_to_mutate


def test_a_layer_that_is_reached_through_a_closure_keeps_its_state():
    inner = wrap(nn.BatchNorm1d(4))
    model = Model("closure", lambda _, X, is_train: inner(X, is_train), layers=[inner])
    before = model.to_bytes()
    assert len(signature(model, floats(3, 4), training=True).buffers_to_mutate) == 3
    assert model.to_bytes() == before
    assert not any(gradient.any() for gradient in gradients(model).values())


def test_a_layer_that_is_used_twice_is_tied():
    shared = Linear(4, 4).initialize()
    model = chain(shared, add(wrap(nn.Linear(4, 4)), shared))
    found = signature(model, floats(3, 4))
    assert found.parameters == tuple(parameters(model)) == ("0/W", "0/b", "1/0/weight", "1/0/bias")
    assert found.tied == (("0/W", "1/1/W"), ("0/b", "1/1/b"))


def test_data_parallel_adds_nothing_to_the_paths():
    shared, X = Linear(4, 4).initialize(), floats(3, 4)
    expected = signature(chain(shared, shared), X, training=True)
    assert signature(DataParallel(chain(shared, shared)), X, training=True) == expected
    assert signature(chain(DataParallel(shared), shared), X, training=True) == expected


def test_restored_weights_still_wait_for_a_lazy_model(tmp_path):
    import keras

    X = floats(3, 4)
    saved, model = (wrap(keras.layers.Dense(2)) for _ in range(2))
    expected = saved.predict(X)
    Checkpoint(model=saved).save(tmp_path / "saved")
    Checkpoint(model=model).restore(tmp_path / "saved")
    assert signature(model, X, dims=False).parameters == tuple(parameters(saved))
    numpy.testing.assert_array_equal(model.predict(X), expected)


def test_gradients_pass_zero_weights_and_stop_where_a_model_detaches():
    def tree(function):
        zeros = Linear(2, 4, init_W=thinc.api.zero_init)
        layers = [Relu(4, 4), wrap(nn.Linear(4, 4)), wrap(Function(function)), zeros]
        return chain(*layers).initialize(X=floats(3, 4))

    found = signature(tree(lambda x: x * 0), floats(3, 4), training=True)
    assert gradient_paths(found) == (list(found.parameters), ["input"])
    found = signature(tree(lambda x: x.detach()), floats(3, 4), training=True)
    assert gradient_paths(found) == (["3/W", "3/b"], [])


def test_names_come_from_keys_and_never_collide():
    X = {"a b": floats(2), "a-b": floats(2), "é": floats(2).astype("float64"), "flag": True}
    found = signature(tuplify(noop(), noop()), X, dims=False)
    assert found.user_inputs == ("a_b", "a_b_1", "input")
    assert [(x.path, x.dtype) for x in found.user_input_specs][2] == ("X['é']", "float32")
    assert len(set(found.user_inputs + found.user_outputs)) == 9
    assert shapes(found.user_output_specs) == [(2,)] * 6


@pytest.mark.parametrize(
    ("model", "X", "message"),
    [
        (lambda: chain(noop(), Linear(2, 4)), floats(3, 4), "at '1/' has no weights yet"),
        (lambda: Linear(2, 4).initialize(), floats(3, 5), r"failed on the input float32 \(3, 5\)"),
        (lambda: wrap(None), floats(3, 4), "no model yet"),
        (lambda: thinc.api.PyTorchWrapper(nn.ReLU()), floats(3, 4), "thinc_shims.wrap"),
        (lambda: None, floats(3, 4), "Pass a Thinc layer"),
        (lambda: 3, floats(3, 4), "not a model"),
        (lambda: "model.txt", floats(3, 4), "a path must end in .onnx"),
        (noop, floats(0, 4), "not empty"),
        (noop, [[1.0, 2.0]], "no array"),
        (noop, (floats(2), object()), "holds a object"),
        (noop, numpy.array(["a"]), "dtype <U1"),
    ],
)
def test_what_cannot_be_described_is_refused(model, X, message):
    with pytest.raises(ShimError, match=message):
        signature(model(), X)
