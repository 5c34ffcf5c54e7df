import numpy
import pytest
from thinc.api import NumpyOps, Ragged
from torch import nn

from tests.reference import close, random
from thinc_shims import ShimError, wrap_sequences

ITEMS = [random(length, 4) for length in (2, 5, 3)]


def test_batches_without_steps_have_the_width_of_the_output():
    model = wrap_sequences(nn.Linear(4, 3)).initialize(ITEMS)
    assert model.predict(Ragged(random(0, 4), numpy.zeros(0, "i"))).dataXd.shape == (0, 3)
    assert model.predict([numpy.zeros((0, 0))])[0].shape == (0, 3)


def test_a_slice_of_a_padded_batch_gives_that_slice():
    model, batch = wrap_sequences(nn.Linear(4, 3)), NumpyOps().list2padded(ITEMS)
    close(model.predict(batch[0:2]).data, model.predict(batch).data[:, :2])


def test_lengths_that_do_not_fit_their_rows_are_refused():
    with pytest.raises(ShimError, match="6 rows"):
        wrap_sequences(nn.Linear(4, 3)).predict(Ragged(random(6, 4), numpy.array([2, 2])))


def test_one_number_for_each_step_is_not_taken_for_a_pooled_output():
    with pytest.raises(ShimError, match=r"\(batch, steps, 1\)"):
        wrap_sequences(nn.Sequential(nn.Linear(4, 1), nn.Flatten())).initialize(ITEMS)


def test_loading_keeps_the_instances_own_max_length():
    data = wrap_sequences(nn.Tanh(), max_length=2).to_bytes()
    assert len(wrap_sequences(nn.Tanh(), max_length=5).from_bytes(data).predict(ITEMS)) == 3
