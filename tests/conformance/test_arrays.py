import dataclasses
from typing import Any

import numpy
import pytest
from thinc.api import SGD, Adam, ArgsKwargs

from tests.reference import close, evaluate, random, same, slope, train
from thinc_shims import ShimError

from .device import gradients, parameters, wrap
from .models import DY, W, X, expected_gradients, linear, squashed, two_heads


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    result = numpy.zeros(array.nbytes + 1, "uint8")[1:].view(array.dtype).reshape(array.shape)
    result[...] = array
    return result


LAYOUTS = {
    "reversed": lambda array: array[::-1].copy()[::-1],
    "transposed": lambda array: array.T.copy().T,
    "sliced": lambda array: numpy.repeat(array, 2, axis=1)[:, ::2],
    "read-only": read_only,
    "unaligned": unaligned,
    "big-endian": lambda array: array.astype(">f4"),
    "float64": lambda array: array.astype("float64"),
}


def is_for_thinc(array):
    flags = array.flags
    return array.dtype == "float32" and flags.owndata and flags.writeable and flags.c_contiguous


@pytest.mark.core
def test_any_layout_gives_the_result_of_a_plain_copy(kit):
    model = wrap(kit.custom(squashed, W=W))
    dX, dW = expected_gradients(squashed, {"W": W}, X, DY)
    for count, layout in enumerate(LAYOUTS.values(), 1):
        close(model.predict(layout(X)), evaluate(squashed, {"W": W}, X))
        Y, backprop = model.begin_update(layout(X))
        result = backprop(layout(DY))
        close(result, dX)
        close(gradients(model)["W"], count * dW["W"])
        assert is_for_thinc(Y) and is_for_thinc(result)


@pytest.mark.core
def test_changing_arrays_in_place_leaves_the_gradient_alone(kit):
    model = wrap(kit.custom(squashed, W=W))
    given, dY = X.copy(), DY.copy()
    Y, backprop = model.begin_update(given)
    Y -= 5
    given[...] = 0
    dX = backprop(dY)
    dY[...] = 0
    expected_dX, dW = expected_gradients(squashed, {"W": W}, X, DY)
    close(dX, expected_dX)
    dX[...] = 0
    close(gradients(model)["W"], dW["W"])


def test_a_model_that_works_in_place_leaves_the_input_alone(kit):
    def doubling(F, w, X):
        X *= 2
        return X @ w.W

    model, given = wrap(kit.custom(doubling, W=W)), X.copy()
    close(model.predict(given), 2 * X @ W)
    close(model.begin_update(given)[1](DY), 2 * DY @ W.T)
    assert (given == X).all()


def test_an_output_that_is_the_input_or_a_weight_is_a_copy(kit):
    module = kit.custom(lambda F, w, X: (X, w.W), W=W)
    model, dW = wrap(module), W.copy()
    (first, second), backprop = model.begin_update(X)
    dX = backprop((X, dW))
    second += 1
    dW += 1
    assert not numpy.shares_memory(first, X) and not numpy.shares_memory(dX, X)
    close(dX, X)
    close(kit.weight(module, "W"), W)
    close(gradients(model)["W"], W)


@pytest.mark.parametrize("dtype", ["int16", "int32", "int64", "uint32", "uint64"])
def test_ids_and_masks_train_and_get_zero_gradients(kit, dtype):
    def embed(F, w, ids, mask, X):
        return F.where(mask, F.take(w.W, ids) * X)

    ids, mask = numpy.array([0, 3, 3, 1, 2], dtype), DY > 0
    model = wrap(kit.custom(embed, W=W))
    Y, backprop = model.begin_update([ids, mask, DY])
    d_ids, d_mask, dX = result = backprop(numpy.ones_like(Y))
    assert isinstance(result, tuple)
    close(d_ids, numpy.zeros(ids.shape))
    close(d_mask, numpy.zeros(mask.shape))
    close(dX, W[ids] * mask)
    close(gradients(model)["W"], slope(lambda W: (W[ids] * DY * mask).sum(), W))


def test_an_id_that_the_framework_cannot_hold_is_refused(kit):
    model = wrap(kit.custom(lambda F, w, ids: F.take(w.W, ids), W=W))
    with pytest.raises(ShimError, match=rf"X\['ids'\].* to {2**63 + 1}.*range -\d+ to \d+"):
        model.predict({"ids": numpy.array([1, 2**63 + 1], "uint64")})


@dataclasses.dataclass
class Result:
    scores: Any
    inner: Any
    nothing: Any = None


def nested(F, w, first, second, *, scale, flag):
    assert flag == "text"
    hidden = first @ w.W
    return {"z": Result(F.tanh(hidden) * scale, [second["b"] * hidden]), "a": second["a"] * 2}


def test_nested_inputs_and_outputs_keep_their_structure(kit):
    second, scale = {"b": random(5, 3, seed=1), "a": random(2)}, random(5, 3, seed=2)
    model = wrap(kit.custom(nested, W=W))
    Y, backprop = model.begin_update(ArgsKwargs((X, second), {"scale": scale, "flag": "text"}))
    assert isinstance(Y["z"], Result) and Y["z"].nothing is None and list(Y) == ["z", "a"]
    close(Y["z"].inner[0], second["b"] * (X @ W))
    dX = backprop({"a": None, "z": Result(DY, [2 * DY])})

    def loss(X):
        Y = evaluate(nested, {"W": W}, X, second, scale=scale, flag="text")["z"]
        return (Y.scores * DY + Y.inner[0] * 2 * DY).sum()

    assert isinstance(dX, ArgsKwargs)
    close(dX.args[0], slope(loss, X))
    close(dX.args[1]["b"], 2 * DY * (X @ W))
    close(dX.args[1]["a"], numpy.zeros(2))
    close(dX.kwargs["scale"], DY * numpy.tanh(X @ W))


def test_a_dict_is_keyword_inputs_and_plain_values_may_change(kit):
    model = wrap(kit.custom(lambda F, w, X, factor: X @ w.W * factor, W=W))
    for factor in (2.0, 3.0):
        Y, backprop = model.begin_update({"X": X, "factor": factor})
        close(Y, X @ W * factor)
        close(backprop(DY)["X"], DY @ W.T * factor)


def test_one_array_given_twice_gets_two_gradients(kit):
    model = wrap(kit.custom(lambda F, w, a, b: (a + 2 * b) @ w.W, W=W))
    first, second = model.begin_update((X, X))[1](DY)
    close(first, DY @ W.T)
    close(second, 2 * DY @ W.T)


def test_a_scalar_output_trains(kit):
    model = wrap(kit.custom(lambda F, w, X: F.total(X @ w.W), W=W))
    Y, backprop = model.begin_update(X)
    close(backprop(Y * 0 + 2), 2 * numpy.ones((5, 3)) @ W.T)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_a_model_of_another_float_type_trains_and_gives_float32(kit, dtype):
    module = kit.custom(linear, dtype, W=W)
    model = wrap(module)
    Y, backprop = model.begin_update(X)
    dX = backprop(DY)
    assert is_for_thinc(Y) and is_for_thinc(dX)
    close(Y, X @ W, 0.05)
    close(dX, DY @ W.T, 0.05)
    model.finish_update(SGD(0.1, grad_clip=0.0))
    close(kit.weight(module, "W"), W - 0.1 * X.T @ DY, 0.05)


def test_updates_too_small_for_bfloat16_add_up(kit):
    module = kit.custom(linear, "bfloat16", W=numpy.ones((1, 1), "f"))
    model, optimizer, one = wrap(module), SGD(0.001), numpy.ones((1, 1), "f")
    for _ in range(50):
        model.begin_update(one)[1](one)
        model.finish_update(optimizer)
    close(kit.weight(module, "W"), [[0.95]], 0.003)


@pytest.mark.empty_batch
def test_zero_rows_give_an_empty_result_and_change_nothing(kit):
    net, optimizer = kit.Net(), Adam(0.1)
    model = train(wrap(net), optimizer)
    before = model.to_bytes()
    assert model.predict(X[:0]).shape == (0, 3)
    Y, backprop = model.begin_update(X[:0])
    assert Y.shape == (0, 3) and backprop(Y).shape == (0, 4)
    model.finish_update(optimizer)
    assert model.to_bytes() == before


def test_an_empty_input_beside_a_full_one_is_no_empty_batch(kit):
    model = wrap(kit.custom(lambda F, w, X, edges: X @ w.W + F.total(edges), W=W))
    Y, backprop = model.begin_update((X, X[:0]))
    close(Y, X @ W)
    close(backprop(DY)[0], DY @ W.T)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ((DY[:, :1], DY), r"dY\[0\] has shape \(5, 1\).*\(5, 3\)"),
        ((DY, DY.T), r"dY\[1\] has shape \(3, 5\).*\(5, 3\)"),
        ((DY,), "structure of the output"),
        (DY, "structure of the output"),
        ((DY, DY.tolist()), r"dY\[1\] is a list"),
        ((DY, DY.astype(str)), "dtype"),
    ],
)
def test_a_wrong_gradient_is_refused_and_can_be_given_again(kit, wrong, message):
    model = wrap(kit.custom(two_heads, W=W, V=W))
    model.name = "heads"
    model.begin_update(X)[1]((DY, DY))
    before = gradients(model)
    _, backprop = model.begin_update(X)
    with pytest.raises(ShimError, match=f"heads.*{message}"):
        backprop(wrong)
    assert same(gradients(model), before)
    backprop([DY, DY])
    close(gradients(model)["W"], 2 * X.T @ DY)


@pytest.mark.parametrize("wrong", [random(5, 7), X.astype(str), X.astype(object), None])
def test_a_wrong_input_is_refused_and_changes_nothing(kit, wrong):
    model = train(wrap(kit.Net()), Adam())
    model.name = "net"
    before, weights = model.to_bytes(), parameters(model)
    for run in (model.predict, model.begin_update):
        with pytest.raises(ShimError, match="Layer 'net'"):
            run(wrong)
    assert model.to_bytes() == before
    assert not same(parameters(train(model, Adam())), weights)
