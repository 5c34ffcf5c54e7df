import jax.numpy as jnp
import keras
import numpy
import optax
import paddle
import pytest
import tensorflow as tf
import torch
from flax import nnx
from thinc.api import Linear, chain

import thinc_shims as ts

from .runs import DATA, check_refused, guest

VARIABLES = [torch.tensor, paddle.to_tensor, tf.Variable, keras.Variable]
OPTIMIZERS = {
    "torch": lambda: torch.optim.Adam(torch.nn.Linear(1, 1).parameters()),
    "keras": keras.optimizers.Adam,
    "paddle": lambda: paddle.optimizer.Adam(parameters=paddle.nn.Linear(1, 1).parameters()),
    "optax": lambda: optax.adam(0.1),
    "flax": lambda: nnx.Optimizer(nnx.Dict(), optax.adam(0.1), wrt=nnx.Param),
}


@pytest.mark.parametrize("make", [*VARIABLES, tf.constant, jnp.array])
def test_tensors_are_plain_data(make, file):
    one, two = numpy.ones(2, "f"), numpy.full(2, 2, "f")
    state = {"losses": [make(one), make(two)], "best": make(one), "step": 2}
    ts.Checkpoint(tensor=make(two), state=state).save(file)
    own, state = make(one.copy()), {"losses": [], "best": numpy.inf}
    (run := ts.Checkpoint(tensor=own, state=state)).restore(file)
    assert (run.tensor is own) == (make in VARIABLES) and state["step"] == 2
    found = [run.tensor, *state["losses"], state["best"]]
    assert [numpy.array(x.numpy() if hasattr(x, "numpy") else x)[0] for x in found] == [2, 1, 2, 1]
    assert {type(x) for x in found} == {type(own)}
    wider = ts.Checkpoint(tensor=make(numpy.ones(3, "f")))
    check_refused(ts.Checkpoint(tensor=own), wider, r"saved as \(2,\)", file)
    ts.Checkpoint(state={"losses": []}).save(file)
    ts.Checkpoint(state=state).restore(file)
    assert state == {"losses": []}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_finish_update_refuses_another_frameworks_optimizer(name):
    optimizer, message = OPTIMIZERS[name](), f"{name}'s.*Thinc optimizer.*as_torch"
    native, hosted = chain(Linear(4, 4), Linear(4, 4)).initialize(), Linear(4, 4).initialize()
    ts.freeze(native, "0/*")
    host = ts.as_torch(hosted)
    fixed = ts.wrap(torch.nn.Linear(4, 4), stop_gradient=True)
    for model in (guest(0), native, host.thinc_model, fixed, ts.wrap(None)):
        with pytest.raises(ts.ShimError, match=message):
            model.finish_update(optimizer)
    model = guest(0)
    model.begin_update(DATA)[1](DATA)
    weights, gradients = model.to_bytes(), {k: x.copy() for k, x in ts.gradients(model).items()}
    with pytest.raises(ts.ShimError, match=message):
        model.finish_update(optimizer)
    assert model.to_bytes() == weights
    numpy.testing.assert_equal(ts.gradients(model), gradients)
