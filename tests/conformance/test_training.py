import gc
import weakref

import numpy
import pytest
from thinc.api import SGD, Adam, Linear, Optimizer, RAdam, Softmax, chain, set_dropout_rate

from tests.reference import close, layer_weights, native, random, same, train
from thinc_shims import ShimError, fix_random_seed

from .device import gradients, on, parameters, wrap
from .models import DY, W, X, expected_gradients, linear, square, squashed, two_heads


def plain_sgd(**options):
    return SGD(0.1, grad_clip=0.0, **options)


class Halving(Optimizer):
    def __call__(self, key, weights, gradient):
        return super().__call__(key, weights, gradient, lr_scale=0.5)


OPTIMIZERS = {
    "sgd": lambda: SGD(0.05),
    "sgd-l2": lambda: SGD(0.05, L2=0.1, L2_is_weight_decay=False, grad_clip=3.0),
    "adam": lambda: Adam(0.01),
    "adam-decay": lambda: Adam(0.01, L2=0.5, grad_clip=0.0),
    "adam-schedule": lambda: Adam([0.03, 0.02, 0.01, 0.005], L2=0.1, L2_is_weight_decay=False),
    "radam": lambda: RAdam(0.05, L2=0.1),
    "subclass": lambda: Halving(0.01),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.core
def test_twenty_steps_match_thincs_native_layers(kit, name):
    pairs = layer_weights(4, 8, 3)
    ours, theirs = OPTIMIZERS[name](), OPTIMIZERS[name]()
    model, twin = train(wrap(kit.dense(pairs)), ours, 20), train(native(pairs), theirs, 20)
    assert abs(twin.predict(X) - native(pairs).predict(X)).max() > 0.1
    close(model.predict(X), twin.predict(X))
    with model.use_params(ours.averages), twin.use_params(theirs.averages):
        close(model.predict(X), twin.predict(X))
    assert list(ours.nr_update.values()) == [20] * 4
    assert sorted(x.size for x in ours.mom2.values()) == sorted(
        x.size for x in theirs.mom2.values()
    )


def test_a_plain_function_is_called_once_for_each_tensor(kit):
    module, names = kit.custom(lambda F, w, X: X @ w.W * w.s, W=W, s=numpy.float32(1)), []

    def descend(key, weights, gradient):
        names.append(key[1])
        return weights - 0.1 * gradient, gradient

    model = wrap(module)
    model.begin_update(X)[1](DY)
    model.finish_update(descend)
    assert sorted(names) == ["W", "s"]
    close(kit.weight(module, "W"), W - 0.1 * X.T @ DY)
    close(kit.weight(module, "s"), 1 - 0.1 * (X @ W * DY).sum())


def test_a_function_may_keep_the_weights_and_change_them_later(kit):
    module, kept = kit.custom(linear, W=W), []
    model = wrap(module)
    model.begin_update(X)[1](DY)
    model.finish_update(lambda *arguments: kept.append(arguments) or arguments[1:])
    close(model.predict(X), X @ W)
    plain_sgd()(*kept.pop())
    close(model.predict(X), X @ (W - 0.1 * X.T @ DY))


@pytest.mark.core
def test_three_backprops_make_one_step_with_their_sum(kit):
    module = kit.custom(linear, W=W)
    model, optimizer = wrap(module), plain_sgd()
    for steps in (1, 2):
        for factor in (1, 2, 3):
            model.begin_update(X)[1](factor * DY)
        model.finish_update(optimizer)
        close(kit.weight(module, "W"), W - steps * 0.1 * 6 * X.T @ DY)
    assert not gradients(model)["W"].any()


def test_weights_without_a_gradient_do_not_move(kit):
    module = kit.custom(two_heads, W=W, V=W, unused=W)
    model, optimizer = wrap(module), Adam(0.1, L2=0.1)
    model.finish_update(optimizer)
    model.begin_update(X)[1]((DY, DY))
    model.finish_update(optimizer)
    before = parameters(model)
    assert (before["unused"] == W).all() and (before["V"] != W).all()
    model.finish_update(optimizer)
    assert same(parameters(model), before)
    model.begin_update(X)[1]((DY, None))
    model.finish_update(optimizer)
    after = parameters(model)
    assert (after["V"] == before["V"]).all() and (after["W"] != before["W"]).all()


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.core
def test_two_forwards_backprop_in_either_order(kit, order):
    model, batches = wrap(kit.custom(squashed, W=W)), [X, random(5, 4, seed=1)]
    backprops = [model.begin_update(batch)[1] for batch in batches]
    expected = [expected_gradients(squashed, {"W": W}, batch, DY) for batch in batches]
    for index in order:
        close(backprops[index](DY), expected[index][0])
    close(gradients(model)["W"], expected[0][1]["W"] + expected[1][1]["W"])


def test_a_backprop_that_is_never_called_keeps_nothing(kit):
    held = []

    def convert_outputs(model, outputs, is_train):
        Y, get_dY = default(model, outputs, is_train)
        held.append(weakref.ref(outputs[1] if isinstance(outputs, tuple) else outputs))
        return Y, get_dY

    model = wrap(kit.custom(linear, W=W))
    default, model.attrs["convert_outputs"] = model.attrs["convert_outputs"], convert_outputs
    model.begin_update(X)
    gc.disable()
    try:
        model.begin_update(X)
        assert held[-1]() is None
    finally:
        gc.enable()
    model.begin_update(X)[1](DY)
    close(gradients(model)["W"], X.T @ DY)


@pytest.mark.core
def test_a_late_backprop_uses_the_weights_of_its_forward(kit):
    def scaled(F, w, X):
        return F.tanh(X @ w.W * w.s) * w.s

    weights = {"W": W, "s": random(3)}
    module = kit.custom(scaled, **weights)
    model, optimizer = wrap(module), plain_sgd()
    _, late = model.begin_update(X)
    train(model, optimizer, 2)
    with model.use_params(optimizer.averages):
        model.predict(X)
    train(model, optimizer)
    moved = parameters(model)
    dX, expected = expected_gradients(scaled, weights, X, DY)
    close(late(DY), dX)
    assert same(parameters(model), moved)
    model.finish_update(optimizer)
    for name in weights:
        close(kit.weight(module, name), moved[name] - 0.1 * expected[name])


def test_a_second_call_of_a_backprop_needs_an_option(kit):
    _, backprop = wrap(kit.custom(linear, W=W)).begin_update(X)
    backprop(DY)
    with pytest.raises(ShimError, match="retain_graph=True"):
        backprop(DY)
    model = wrap(kit.custom(linear, W=W), retain_graph=True)
    _, backprop = model.begin_update(X)
    for _ in range(2):
        close(backprop(DY), DY @ W.T)
    close(gradients(model)["W"], 2 * X.T @ DY)


def test_an_inference_pass_has_no_backprop(kit):
    with pytest.raises(ShimError, match="begin_update"):
        wrap(kit.custom(linear, W=W))(X, is_train=False)[1](DY)


@pytest.mark.core
def test_averages_are_used_and_saved_and_the_weights_return(kit):
    module, optimizer = kit.custom(linear, W=W), Adam(0.1)
    model = train(wrap(module), optimizer, 5)
    (average,), own = on(numpy, optimizer.averages).values(), kit.weight(module, "W")
    assert abs(average - own).max() > 0.01
    with pytest.raises(KeyError), model.use_params(optimizer.averages):
        close(model.predict(X), X @ average)
        data = model.to_bytes()
        raise KeyError
    assert (kit.weight(module, "W") == own).all()
    close(wrap(kit.custom(linear, W=-W)).from_bytes(data).predict(X), X @ average)


@pytest.mark.needs("freezing")
def test_frozen_weights_stay_as_they_are_and_pass_the_gradient_on(kit):
    module = kit.custom(lambda F, w, X: X @ w.W + w.b, W=W, b=random(3))
    optimizer = Adam(0.1, L2=0.1)
    model = train(wrap(module), optimizer, 5)
    before = parameters(model)
    model.begin_update(X)[1](DY)
    kit.freeze(module, "W")
    after = parameters(train(model, optimizer, 2))
    assert (after["W"] == before["W"]).all() and (after["b"] != before["b"]).all()
    kit.freeze(module, "b")
    close(model.begin_update(X)[1](DY), DY @ before["W"].T)
    assert same(parameters(train(model, optimizer, 2)), after)


def tied_pair(kit, how):
    first = kit.custom(square, W=random(4, 4))
    if how == "one module":
        return chain(wrap(first), wrap(first))
    if how == "one layer":
        return chain(*[wrap(first)] * 2)
    shared = kit.variable(first, "W")
    if how == "across modules":
        return chain(wrap(first), wrap(kit.custom(square, W=shared)))
    return wrap(kit.custom(twice, W=shared, V=shared))


def twice(F, w, X):
    return F.tanh(F.tanh(X @ w.W) @ w.V)


SHARING = ["one module", "one layer", "across modules", "within a module"]


@pytest.mark.parametrize("how", SHARING)
def test_a_shared_weight_takes_one_step_with_the_summed_gradient(kit, how):
    model, optimizer, start = tied_pair(kit, how), plain_sgd(L2=0.5), random(4, 4)
    model.begin_update(X)[1](X)
    model.finish_update(optimizer)
    expected = expected_gradients(twice, {"W": start, "V": start}, X, X)[1]
    (result,) = parameters(model).values()
    close(result, (start - 0.1 * (expected["W"] + expected["V"])) * 0.95)
    assert list(optimizer.nr_update.values()) == [1]


def test_wrapped_and_native_layers_have_their_own_optimizer_state(kit):
    layers = [wrap(kit.custom(square, W=random(4, 4))) for _ in range(2)]
    model, optimizer = chain(*layers, Linear(3, 4)).initialize(), Adam()
    train(model, optimizer)
    assert list(optimizer.nr_update.values()) == [1] * 4
    assert list(parameters(model)) == list(gradients(model)) == ["0/W", "1/W", "2/W", "2/b"]


@pytest.mark.core
def test_predict_has_no_dropout_and_changes_no_state(kit):
    net = kit.Net(rate=0.5)
    model = train(wrap(net), Adam())
    statistics, before = kit.statistics(net), model.to_bytes()
    assert (model.predict(X) == model.predict(X)).all()
    assert model.to_bytes() == before
    assert (model.begin_update(X)[0] != model.begin_update(X)[0]).any()
    assert (kit.statistics(net) != statistics).all()


@pytest.mark.core
def test_statistics_are_updated_once_in_a_pass_as_in_the_forward(kit):
    net = kit.Net(rate=0.5)
    model = wrap(net).initialize(X)
    Y, backprop = model.begin_update(X)
    statistics = kit.statistics(net)
    backprop(DY)
    assert (kit.statistics(net) == statistics).all()
    # The last layer is linear, so this holds only if the backward pass has the same dropout.
    weights, slopes = parameters(model), gradients(model)
    last = sum((weights[path] * slopes[path]).sum() for path in weights if path.startswith("last"))
    close(last, (Y * DY).sum())


@pytest.mark.needs("stopping statistics")
def test_a_batch_norm_that_the_user_stopped_stays_stopped(kit):
    net = kit.Net()
    model = train(wrap(net), Adam())
    kit.hold_statistics(net)
    statistics = kit.statistics(net)
    close(model.predict(X), model.begin_update(X)[0])
    train(model, Adam())
    assert (kit.statistics(net) == statistics).all()


def test_a_scalar_weight_trains_with_adam(kit):
    module, optimizer = kit.custom(lambda F, w, X: X * w.s, s=numpy.float32(2)), Adam(0.1)
    model = wrap(module)
    model.begin_update(X)[1](X)
    model.finish_update(optimizer)
    close(kit.weight(module, "s"), 1.9)
    with model.use_params(optimizer.averages):
        close(model.predict(X), X * 1.9 * 9 / 11)


def test_repeated_ids_in_an_embedding_add_up(kit):
    model, ids = wrap(kit.embedding(W)), numpy.array([1, 3, 1, 1, 0])
    expected = numpy.zeros_like(W)
    numpy.add.at(expected, ids, 2 * DY)
    for _ in range(2):
        model.begin_update(ids)[1](DY)
    model.finish_update(plain_sgd())
    close(model.predict(numpy.arange(4)), W - 0.1 * expected)


@pytest.mark.core
def test_the_next_step_starts_from_weights_that_the_user_assigned(kit):
    module, optimizer = kit.custom(linear, W=W), plain_sgd()
    model = train(wrap(module), optimizer, 2)
    kit.assign(module, "W", -W)
    Y, backprop = model.begin_update(X)
    close(Y, X @ -W)
    backprop(DY)
    model.finish_update(optimizer)
    close(kit.weight(module, "W"), -W - 0.1 * X.T @ DY)


@pytest.mark.parametrize("make", [Adam, Halving])
@pytest.mark.parametrize("bad", [numpy.nan, numpy.inf])
def test_a_gradient_that_is_not_finite_skips_the_step(kit, bad, make):
    pairs, ours, theirs = layer_weights(4, 8, 3), make(0.01), make(0.01)
    model, twin = train(wrap(kit.dense(pairs)), ours), train(native(pairs), theirs)
    dY = DY.copy()
    dY[2, 1] = bad
    model.begin_update(X)[1](dY)
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        model.finish_update(ours)
    close(train(model, ours, 2).predict(X), train(twin, theirs, 2).predict(X))


def test_a_nan_input_does_not_spoil_the_statistics(kit):
    net, optimizer = kit.Net(), Adam()
    model = train(wrap(net), optimizer)
    before = model.predict(X)
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        train(model, optimizer, X=X * numpy.nan)
    close(model.predict(X), before)


def has_dropout(model):
    return (model.begin_update(X)[0] != model.begin_update(X)[0]).any()


@pytest.mark.needs("dropout rate")
def test_set_dropout_rate_reaches_only_a_wrapper_that_opted_in(kit):
    assert has_dropout(set_dropout_rate(wrap(kit.Net(rate=0.5)), 0.0))
    assert not has_dropout(set_dropout_rate(wrap(kit.Net(rate=0.5), dropout=0.5), 0.0))
    model = wrap(kit.Net(rate=0.0), dropout=0.0)
    assert not has_dropout(model)
    assert has_dropout(set_dropout_rate(model, 0.5))


def test_one_seed_gives_one_run(kit):
    def run(seed):
        fix_random_seed(seed)
        return train(wrap(kit.Net(rate=0.5)), Adam(0.1), 2)

    model = run(1)
    assert same(parameters(model), parameters(run(1)))
    assert not same(parameters(model), parameters(run(2)))
    outputs = []
    for _ in range(2):
        fix_random_seed(3)
        outputs.append(model.begin_update(X)[0])
    assert (outputs[0] == outputs[1]).all()


def test_initialize_infers_widths_and_ignores_the_final_output(kit):
    layer = wrap(kit.lazy() or kit.Net())
    model = chain(layer, Softmax()).initialize(X, random(5, 9))
    assert (layer.get_dim("nI"), layer.get_dim("nO")) == (4, 3)
    assert model.predict(X).shape == (5, 9)
    assert "Trainable params: 63" in str(layer.shims[0])


@pytest.mark.parametrize("dims", [{"nO": 5}, {"nI": 5}])
def test_a_declared_width_must_be_right(kit, dims):
    with pytest.raises(ShimError, match=r"n[IO] is 5, but .* has width [34]"):
        wrap(kit.Net(), **dims).initialize(X)
