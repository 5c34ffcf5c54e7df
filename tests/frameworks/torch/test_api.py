"""The wrappers and array helpers that have the names of Thinc's own."""

import copy

import numpy
import pytest
import thinc.api
from thinc.api import Adam, ArgsKwargs, NumpyOps
from torch import nn

import thinc_shims as ts
from tests.reference import close, random, train

X, DY = random(5, 4), random(5, 3)


def test_converters_written_for_thinc_work_unchanged():
    def convert_inputs(model, X, is_train):
        tensor = thinc.api.xp2torch(X, requires_grad=is_train)
        return ArgsKwargs((tensor,), {}), lambda dX: thinc.api.torch2xp(dX.args[0])

    def convert_outputs(model, X_Y, is_train):
        part = X_Y[1][:, :2] * 2

        def get_dY(dY):
            return ArgsKwargs((part,), {"grad_tensors": thinc.api.xp2torch(dY)})

        return thinc.api.torch2xp(part), get_dY

    module = nn.Linear(4, 3)
    ours = ts.PyTorchWrapper(copy.deepcopy(module), convert_inputs, convert_outputs)
    theirs = thinc.api.PyTorchWrapper(module, convert_inputs, convert_outputs)
    close(train(ours, Adam(0.1), 3).predict(X), train(theirs, Adam(0.1), 3).predict(X))
    close(ours.begin_update(X)[1](DY[:, :2]), theirs.begin_update(X)[1](DY[:, :2].copy()))
    with pytest.raises(ts.ShimError, match=r"\(5, 3\).*\(5, 2\)"):
        ours.begin_update(X)[1](DY)


def test_the_rnn_wrapper_matches_thincs_and_warns_of_padding():
    module, batch = nn.LSTM(4, 3), NumpyOps().list2padded([X, X[:2]])
    results = []
    for wrapper in (ts.PyTorchRNNWrapper, thinc.api.PyTorchRNNWrapper):
        Y, backprop = wrapper(copy.deepcopy(module)).begin_update(batch)
        results.append((Y.data.copy(), backprop(Y).data))
    close(results[0][0], results[1][0])
    close(results[0][1], results[1][1])
    with pytest.warns(UserWarning, match="wrap_sequences"):
        ts.PyTorchRNNWrapper(nn.LSTM(4, 3, bidirectional=True)).predict(batch)


def test_array_helpers_copy_and_survive_negative_strides():
    tensor = ts.xp2torch(X[::-1], requires_grad=True)
    array = ts.torch2xp(tensor)
    array += 1
    close(ts.torch2xp(tensor), X[::-1])
    assert tensor.requires_grad and not ts.xp2torch(numpy.arange(3), True).requires_grad


def test_a_length_on_the_last_axis_is_not_taken_for_a_width():
    def convolution(length):
        return ts.PyTorchWrapper(nn.Conv1d(2, 3, 2)).initialize(random(5, 2, length))

    assert convolution(12).from_bytes(convolution(10).to_bytes()).has_dim("nO") is None
    assert ts.wrap(nn.Linear(4, 3)).initialize(random(5, 2, 4)).get_dim("nI") == 4
