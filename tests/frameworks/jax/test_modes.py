import jax
import numpy
import pytest
from flax import linen, nnx

from tests.reference import close, random
from thinc_shims import JaxWrapper, wrap, wrap_sequences

X = random(6, 4)


class LinenBlock(linen.Module):
    def __call__(self, X, train=True):
        return X * (2 if train else 1)


class NnxBlock(nnx.Module):
    def __call__(self, X, train=False):
        return X * (2 if train else 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: linen.Sequential([linen.tanh, LinenBlock()]),
        lambda: nnx.Sequential(nnx.tanh, NnxBlock()),
    ],
)
def test_the_layers_of_a_sequential_get_the_mode(make):
    model = wrap(make())
    close(model.predict(X), numpy.tanh(X))
    close(model.begin_update(X)[0], 2 * numpy.tanh(X))


def test_statistics_are_updated_behind_jit_and_a_lambda_warns_that_they_are_not():
    module = linen.BatchNorm(momentum=0.0)
    variables = module.init(jax.random.key(0), X, use_running_average=True)
    model = JaxWrapper(jax.jit(module.apply), variables)
    model.begin_update(X)
    close(model.shims[0].module.params["batch_stats"]["mean"], X.mean(0))
    with pytest.warns(UserWarning, match="can't update batch_stats"):
        JaxWrapper(lambda v, X: module.apply(v, X, True), variables).begin_update(X)


def test_spare_rows_do_not_count_in_statistics():
    norm = nnx.BatchNorm(4, momentum=0.0, rngs=nnx.Rngs(0))
    wrap_sequences(norm).begin_update([X[:2] + 9, X[2:] + 9])
    close(norm.mean[...], X.mean(0) + 9)
