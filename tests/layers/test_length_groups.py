import itertools

import keras
import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import thinc_shims as ts
from tests.reference import close, random, same
from thinc_shims.layers.length_groups import Costs, length_groups

ITEMS = [random(length, 4, seed=length) for length in (2, 150, 0, 3, 1, 140)]
LENGTHS = st.lists(st.integers(1, 60), min_size=1, max_size=8)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(LENGTHS, st.integers(1, 50))
def test_no_other_cut_costs_less(lengths, call):
    def cost(groups):
        return sum(call + len(group) * max(group) for group in groups)

    groups = length_groups(lengths, Costs(call, numpy.inf))
    assert sorted(itertools.chain(*groups)) == list(range(len(lengths)))
    places = range(1, len(lengths))
    cuts = (x for count in range(len(lengths)) for x in itertools.combinations(places, count))
    least = min(cost(numpy.split(numpy.sort(lengths), cut)) for cut in cuts)
    assert cost([[lengths[index] for index in group] for group in groups]) == least


@settings(derandomize=True, max_examples=100, deadline=None)
@given(LENGTHS, st.integers(1, 100))
def test_a_call_stays_within_its_limit(lengths, most):
    groups = length_groups(lengths * 3, Costs(40, most))
    assert sorted(itertools.chain(*groups)) == list(range(3 * len(lengths)))
    for group in groups:
        assert len(group) == 1 or len(group) * max((lengths * 3)[i] for i in group) <= most


def shapes_seen(module, is_train, **options):
    seen = []
    module.register_forward_pre_hook(lambda _, args: seen.append(tuple(args[0].shape[:2])))
    ts.wrap_sequences(module, **options)(ITEMS, is_train)
    return seen


@pytest.mark.parametrize("is_train", [False, True])
def test_items_of_like_length_run_together_only_on_request(is_train):
    assert shapes_seen(torch.nn.Linear(4, 3), is_train) == [(5, 150)]
    assert shapes_seen(torch.nn.Linear(4, 3), is_train, group_by_length=True) == [(2, 150), (3, 3)]


def test_a_model_with_running_statistics_trains_on_the_whole_batch():
    class Normed(torch.nn.BatchNorm1d):
        def forward(self, X):
            return super().forward(X.transpose(1, 2)).transpose(1, 2)

    assert len(shapes_seen(Normed(4), True, group_by_length=True)) == 1
    assert len(shapes_seen(Normed(4), False, group_by_length=True)) == 2


def test_a_regularizer_counts_once():
    layer = keras.layers.Dense(3, kernel_regularizer=keras.regularizers.L2(0.5))
    model = ts.wrap_sequences(layer, group_by_length=True).initialize(ITEMS)
    Ys, backprop = model.begin_update(ITEMS)
    backprop([Y * 0 for Y in Ys])
    close(ts.gradients(model)["kernel"], ts.parameters(model)["kernel"])


def test_wrong_items_are_named_by_their_place_and_add_no_gradient():
    model = ts.wrap_sequences(torch.nn.Linear(4, 3), group_by_length=True, max_length=150)
    with pytest.raises(ts.ShimError, match=r"X\[6\] has shape \(2, 5\)"):
        model.predict([*ITEMS, random(2, 5)])
    with pytest.raises(ts.ShimError, match="max_length is 150"):
        model.predict([*ITEMS, random(151, 4)])
    before, (Ys, backprop) = ts.gradients(model), model.begin_update(ITEMS)
    with pytest.raises(ts.ShimError, match=r"dY\[4\] has shape \(2, 3\)"):
        backprop([*Ys[:4], Ys[0], Ys[5]])
    assert same(ts.gradients(model), before)
