import numpy
import pytest
from thinc.api import Adam, NumpyOps, Ragged

from tests.reference import close, random, same, slope
from thinc_shims import ShimError

from .device import gradients, parameters, wrap_sequences
from .models import W

ITEMS = [random(length, 4) for length in (3, 0, 7, 1)]
D_ITEMS = [random(len(item), 3) for item in ITEMS]


@pytest.fixture
def model(kit):
    if not hasattr(kit, "Recurrent"):
        return wrap_sequences(kit.custom(centred, W=W))
    return wrap_sequences(kit.Recurrent())


def centred(F, w, padded, mask):
    return F.tanh(F.where(mask[:, :, None], padded) @ w.W)


def test_an_items_result_does_not_depend_on_the_padding_or_the_others(model):
    Ys, backprop = model.begin_update(ITEMS)
    dXs, together = backprop(D_ITEMS), gradients(model)
    for X, Y, dY, dX in zip(ITEMS, Ys, D_ITEMS, dXs, strict=True):
        (alone,), backprop = model.begin_update([X])
        close(Y, alone)
        close(dX, backprop([dY])[0])
        assert Y.shape == (len(X), 3) and Y.flags.owndata
    for path, twice in gradients(model).items():
        close(twice, 2 * together[path])


def test_sequence_gradients_match_finite_differences(kit):
    model = wrap_sequences(kit.custom(centred, W=W))
    Ys, backprop = model.begin_update(ITEMS)
    flat, d_flat = numpy.concatenate(ITEMS), numpy.concatenate(D_ITEMS)
    close(numpy.concatenate(Ys), numpy.tanh(flat @ W))
    dX = numpy.concatenate(backprop(D_ITEMS))
    close(dX, slope(lambda X: (numpy.tanh(X @ W) * d_flat).sum(), flat))
    close(gradients(model)["W"], slope(lambda W: (numpy.tanh(flat @ W) * d_flat).sum(), W))


def test_ragged_and_padded_come_back_as_they_came(model):
    ops = NumpyOps()
    Ys, backprop = model.begin_update(ITEMS)
    dXs = backprop(D_ITEMS)
    lengths = ops.asarray1i([len(item) for item in ITEMS])
    Y, backprop = model.begin_update(Ragged(numpy.concatenate(ITEMS), lengths))
    close(Y.data, numpy.concatenate(Ys))
    close(backprop(Ragged(numpy.concatenate(D_ITEMS), lengths)).data, numpy.concatenate(dXs))
    Y, backprop = model.begin_update(ops.list2padded(ITEMS))
    close(Y.data, ops.list2padded(Ys).data)
    close(backprop(ops.list2padded(D_ITEMS)).data, ops.list2padded(dXs).data)


def test_empty_lists_and_items_train_nothing(model):
    model.initialize(ITEMS)
    assert (model.get_dim("nI"), model.get_dim("nO")) == (4, 3)
    before = parameters(model)
    for batch in ([], [ITEMS[1]] * 2):
        Ys, backprop = model.begin_update(batch)
        assert [Y.shape for Y in Ys] == [(0, 3)] * len(batch)
        assert [dX.shape for dX in backprop(Ys)] == [(0, 4)] * len(batch)
        model.finish_update(Adam(0.1, L2=0.1))
    assert same(parameters(model), before)


def test_a_sequence_model_loads_into_a_fresh_instance(kit, model):
    expected = model.predict(ITEMS)
    fresh = kit.Recurrent() if hasattr(kit, "Recurrent") else kit.custom(centred, W=-W)
    close(wrap_sequences(fresh).from_bytes(model.to_bytes()).predict(ITEMS)[2], expected[2])


def test_wrong_sequences_are_refused(model):
    with pytest.raises(ShimError, match=r"X\[1\] has shape \(2, 5\)"):
        model.predict([ITEMS[0], random(2, 5)])
    with pytest.raises(ShimError, match="list of arrays"):
        model.predict(ITEMS[0])
    _, backprop = model.begin_update(ITEMS)
    with pytest.raises(ShimError, match=r"dY\[0\] has shape \(1, 3\), but should have \(3, 3\)"):
        backprop(D_ITEMS[::-1])


@pytest.mark.costly
def test_500_shapes_cause_at_most_30_compilations(kit):
    shapes = set()

    def counting(F, w, padded, mask):
        shapes.add(tuple(padded.shape))
        return padded @ w.W

    model = wrap_sequences(kit.custom(counting, W=W))
    generator, long = numpy.random.default_rng(0), random(300, 4)
    for count, longest in generator.integers(1, [100, 300], size=(500, 2)):
        assert len(model.predict([long[:longest], *[long[:1]] * (count - 1)])) == count
    assert len(shapes) <= 30 if kit.COMPILES else len(shapes) > 400


MIXED = [random(length, 4, seed=length) for length in (2, 150, 0, 3, 1, 2, 140, 4)]


def run_both_ways(model, X, pack=lambda items: items):
    Y, backprop = model.begin_update(pack(X))
    dX = backprop(Y)
    return [
        *(each if isinstance(each, list | numpy.ndarray) else each.data for each in (Y, dX)),
        model.predict(X),
    ], gradients(model)


def pooled(F, w, padded, mask):
    return F.tanh(padded[:, 0] @ w.W)


def ragged(items):
    return Ragged(numpy.concatenate(items), NumpyOps().asarray1i([len(item) for item in items]))


@pytest.mark.parametrize(
    ("function", "pack"),
    [(centred, list), (centred, ragged), (centred, NumpyOps().list2padded), (pooled, list)],
)
def test_grouping_by_length_changes_no_result(kit, function, pack):
    models = (wrap_sequences(kit.custom(function, W=W), group_by_length=x) for x in (False, True))
    (whole, slopes), (grouped, grouped_slopes) = (run_both_ways(x, MIXED, pack) for x in models)
    for expected, found in zip(whole, grouped, strict=True):
        for first, second in zip(expected, found, strict=True):
            close(numpy.asarray(second), numpy.asarray(first))
    close(grouped_slopes["W"], slopes["W"], 1e-3)
