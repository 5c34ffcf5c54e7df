"""Sparse steps, against torch's `SparseAdam` and NumPy."""

import copy
import pickle

import numpy
import pytest
import torch
from thinc.api import SGD, Adam, PyTorchGradScaler

import thinc_shims as ts
from tests.reference import close, random

from .device import gradients, parameters, wrap

TABLE = random(12, 3)
BATCHES = [numpy.array(ids) for ids in ([1, 4, 4, 9], [0, 9], [4], [2, 2, 2, 1], [9, 0], [1])]


def sparse_table(kit, **options):
    return ts.param_group(wrap(kit.embedding(TABLE), **options), "*", sparse=True)


def table_of(model):
    (table,) = parameters(model).values()
    return table


def train(model, optimizer, batches=BATCHES):
    for ids in batches:
        Y, backprop = model.begin_update(ids)
        backprop(Y - 1)
        model.finish_update(optimizer)
    return model


def with_sparse_adam(steps, rate=0.1):
    """The table after each step, each of which is a list of batches, and its moving average."""
    table = torch.nn.Embedding.from_pretrained(torch.tensor(TABLE), freeze=False, sparse=True)
    optimizer, average = torch.optim.SparseAdam(table.parameters(), rate), 0
    for count, batches in enumerate(steps, 1):
        optimizer.zero_grad()
        for ids in batches:
            ((table(torch.tensor(ids)) - 1) ** 2 / 2).sum().backward()
        optimizer.step()
        average += (1 - (1 + count) / (10 + count)) * (table.weight.detach().numpy() - average)
    return table.weight.detach().numpy(), average


@pytest.mark.parametrize("make", [Adam, ts.Adam])
@pytest.mark.parametrize("scaler", [None, PyTorchGradScaler(True, init_scale=64)])
def test_only_the_touched_rows_move_as_under_sparse_adam(kit, make, scaler):
    model, optimizer = sparse_table(kit, lr_scale=0.5, grad_scaler=scaler), make(0.2, grad_clip=0.0)
    table, average = with_sparse_adam([[ids] for ids in BATCHES])
    close(table_of(train(model, optimizer)), table)
    assert (table_of(model)[[3, 5, 11]] == TABLE[[3, 5, 11]]).all()
    with model.use_params(optimizer.averages):
        close(table_of(model), average)
        with model.use_params(optimizer.averages):
            close(table_of(model), average)
    close(table_of(model), table)


def test_the_rows_of_several_backprops_are_summed(kit):
    model, optimizer = sparse_table(kit), Adam(0.1, grad_clip=0.0)
    steps = [BATCHES[:3], BATCHES[3:]]
    for batches in steps:
        for Y, backprop in [model.begin_update(ids) for ids in batches]:
            backprop(Y - 1)
        model.finish_update(optimizer)
    close(table_of(model), with_sparse_adam(steps)[0])


def test_decay_and_clipping_see_the_touched_rows(kit):
    model, dense = sparse_table(kit), numpy.zeros_like(TABLE)
    numpy.add.at(dense, BATCHES[0], dY := random(4, 3))
    model.begin_update(BATCHES[0])[1](dY)
    close(*gradients(model).values(), dense)
    close(ts.clip_grad_norm(model, 0.5), norm := numpy.linalg.norm(dense))
    model.finish_update(SGD(0.1, L2=2.0))
    moved = (TABLE - 0.1 * dense * 0.5 / norm) * 0.8
    close(table_of(model), numpy.where(dense != 0, moved, TABLE))


def test_a_pending_backprop_and_a_non_finite_step(kit):
    model, optimizer = sparse_table(kit), Adam(0.1, grad_clip=0.0)
    pending = model.begin_update(BATCHES[0])
    train(model, optimizer, BATCHES[:2])
    model.begin_update(BATCHES[2])[1](numpy.full((1, 3), numpy.nan, "float32"))
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        model.finish_update(optimizer)
    table, average = with_sparse_adam([[ids] for ids in BATCHES])
    close(table_of(train(model, optimizer, BATCHES[2:])), table)
    with model.use_params(optimizer.averages):
        close(table_of(model), average)
    close(pending[0], TABLE[BATCHES[0]])


def test_a_table_can_change_between_sparse_and_dense_steps(kit):
    model, optimizer = sparse_table(kit), SGD(0.1, grad_clip=0.0)
    plain, plain_optimizer = wrap(kit.embedding(TABLE)), SGD(0.1, grad_clip=0.0)
    for index, ids in enumerate(BATCHES):
        train(ts.param_group(model, "*", sparse=index % 3 > 0), optimizer, [ids])
    train(plain, plain_optimizer)
    with model.use_params(optimizer.averages), plain.use_params(plain_optimizer.averages):
        close(table_of(model), table_of(plain))


@pytest.mark.parametrize("route", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_the_model_and_its_optimizer_goes_on_alike(kit, route):
    model, optimizer = sparse_table(kit), Adam(0.1, grad_clip=0.0)
    model, optimizer = route((train(model, optimizer, BATCHES[:3]), optimizer))
    table, average = with_sparse_adam([[ids] for ids in BATCHES])
    close(table_of(train(model, optimizer, BATCHES[3:])), table)
    with model.use_params(optimizer.averages):
        close(table_of(model), average)
