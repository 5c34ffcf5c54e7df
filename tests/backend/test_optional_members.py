"""Backends that were written against release 380a648, where each of these tests passes too."""

import multiprocessing
import pickle

import catalogue
import numpy
import pytest
from thinc.api import SGD, Adam, ArgsKwargs, PyTorchGradScaler

import thinc_shims as ts
from tests.reference import close, random, train

X, W, DY = random(5, 4), random(4, 3), random(5, 3)


class Matrix:
    """A model, which is also the handle of its one weight."""

    def __init__(self):
        self.value, self.gradient = W.copy(), None


class Base(ts.Backend):
    name = "matrix"

    def __init__(self, module):
        super().__init__(module)
        self.seen = []

    @classmethod
    def accepts(cls, module):
        return isinstance(module, Matrix)

    def is_tensor(self, obj):
        return isinstance(obj, numpy.ndarray)

    def to_tensor(self, array):
        return array

    def to_array(self, tensor):
        return tensor

    def variables(self):
        return [("W", self.module, "trainable")]

    def read(self, handle):
        return handle.value

    def write(self, handle, array):
        handle.value = array

    def predict(self, inputs):
        return inputs.args[0] @ self.module.value

    def forward(self, inputs):
        def pullback(outputs, gradients):
            first, *others = inputs.args
            d_weights = self.d_weights(first.reshape(-1, 4).T @ gradients[0].reshape(-1, 3))
            return [gradients[0] @ self.module.value.T, *[None] * len(others)], d_weights

        return self.predict(inputs), pullback

    def d_weights(self, dW):
        return [(self.module, dW)]


@pytest.fixture
def wrap(monkeypatch):
    """Wrap a new `Matrix` with a backend that is registered for this test only."""

    def wrap(backend, wrapper=ts.wrap, **options):
        monkeypatch.setitem(
            catalogue.REGISTRY, (*ts.registry.backends.namespace, "matrix"), backend
        )
        return wrapper(Matrix(), **options)

    return wrap


@pytest.mark.parametrize("passes", [False, True])
def test_passes_masks_adds_the_keyword_in_both_modes(wrap, passes):
    class Masking(Base):
        passes_masks = passes

        def predict(self, inputs):
            self.seen.append((dict(inputs.kwargs), inputs.args[1].sum(1).tolist()))
            return super().predict(inputs)

    model, items = wrap(Masking, ts.wrap_sequences), [X[:2], X[2:]]
    close(numpy.concatenate(model.predict(items)), X @ W)
    close(numpy.concatenate(model.begin_update(items)[1]([DY[:2], DY[2:]])), DY @ W.T)
    keywords = {"thinc_shims_masked": True} if passes else {}
    assert model.shims[0].backend.seen == [(keywords, [2, 3])] * 2


class Retaining(Base):
    def d_weights(self, dW):
        self.seen.append(self.retain_graph)
        return super().d_weights(dW)

    def backward_arguments(self, request):
        self.retained_before = self.retain_graph
        self.retain_graph = self.retain_graph or request.kwargs["keep"]
        return [request.args[0]], [request.kwargs["gradient"]]


def test_retain_graph_tells_the_pullback_whether_it_may_be_called_again(wrap):
    model = wrap(Retaining, retain_graph=True)
    _, backprop = model.begin_update(X)
    backprop(DY)
    model.shims[0].retain_graph = False
    backprop(DY)
    assert model.shims[0].backend.seen == [True, False]
    close(ts.gradients(model)["W"], 2 * X.T @ DY)


def naming_its_tensors(model, given, is_train):
    _, Y = given
    return Y, lambda request: ArgsKwargs((Y,), request)


def test_backward_arguments_reads_a_converters_request_and_may_retain_the_graph(wrap):
    model = wrap(Retaining, convert_outputs=naming_its_tensors)
    _, backprop = model.begin_update(X)
    for keep in (True, False):
        close(backprop({"gradient": DY, "keep": keep}), DY @ W.T)
    assert model.shims[0].backend.seen == [True, False]
    with pytest.raises(ts.ShimError, match="called already"):
        backprop({"gradient": DY, "keep": False})
    _, backprop = wrap(Base, convert_outputs=naming_its_tensors).begin_update(X)
    with pytest.raises(ts.ShimError, match="structure of the output"):
        backprop({"gradient": DY})


@pytest.mark.parametrize("retain", [False, True])
def test_backward_arguments_sees_the_retain_graph_of_wrap(wrap, retain):
    model = wrap(Retaining, convert_outputs=naming_its_tensors, retain_graph=retain)
    model.begin_update(X)[1]({"gradient": DY, "keep": False})
    backend = model.shims[0].backend
    assert (backend.seen, backend.retained_before) == ([retain], retain)


class Keeping(Base):
    keeps_gradients = True

    def held_gradient(self, handle):
        return handle.gradient

    def hold_gradient(self, handle, array):
        handle.gradient = array

    def d_weights(self, dW):
        held = self.module.gradient
        self.module.gradient = dW if held is None else held + dW
        return []


class KeepingInPlace(Keeping):
    in_place = True


@pytest.mark.parametrize("scaler", [None, PyTorchGradScaler(True, init_scale=1024)])
@pytest.mark.parametrize("backend", [Keeping, KeepingInPlace])
def test_kept_gradients_are_summed_copied_stepped_on_and_cleared(wrap, backend, scaler):
    model = wrap(backend, grad_scaler=scaler)
    for _ in range(2):
        model.begin_update(X)[1](DY)
    for each in (pickle.loads(pickle.dumps(model)), model):
        matrix = each.shims[0].module
        close(matrix.gradient, 2 * X.T @ DY)
        close(ts.gradients(each)["W"], 2 * X.T @ DY)
        each.finish_update(SGD(0.1, grad_clip=0.0))
        close(matrix.value, W - 0.2 * X.T @ DY)
        assert matrix.gradient is None


class InPlace(Base):
    in_place = True


def test_in_place_steps_in_the_weights_memory_unless_a_backprop_needs_it(wrap):
    plain, model = wrap(Base), wrap(InPlace)
    untouched, own = (each.shims[0].module.value for each in (plain, model))
    close(train(model, Adam(0.1), 3).predict(X), train(plain, Adam(0.1), 3).predict(X))
    assert model.shims[0].module.value is own and (own != W).all() and (untouched == W).all()
    before, (_, late) = own.copy(), model.begin_update(X)
    train(model, Adam(0.1))
    close(late(DY), DY @ before.T)
    assert (model.shims[0].module.value != before).all()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("survives", [True, False])
def test_survive_fork_is_asked_in_the_child_only(wrap, survives):
    class Forking(Base):
        def survive_fork(self):
            self.seen.append("asked")
            return survives

    def child():
        try:
            outputs = [model.predict(X) for _ in range(2)][-1]
        except ts.ShimError as error:
            outputs = str(error)
        sender.send((outputs, model.shims[0].backend.seen))

    model, context = wrap(Forking), multiprocessing.get_context("fork")
    model.predict(X)
    receiver, sender = context.Pipe(duplex=False)
    (process := context.Process(target=child, daemon=True)).start()
    assert receiver.poll(60)
    outputs, seen = receiver.recv()
    process.join()
    assert (seen, model.shims[0].backend.seen) == (["asked"], [])
    if survives:
        close(outputs, X @ W)
    else:
        assert "matrix ran before this process was forked" in outputs


class Compiling(Base):
    jit_compile = False


def test_a_boolean_class_attribute_takes_the_option_of_its_name(wrap):
    assert wrap(Compiling).shims[0].backend.jit_compile is False
    model = wrap(Compiling, jit_compile=True)
    for each in (model, model.copy(), pickle.loads(pickle.dumps(model))):
        assert each.shims[0].backend.jit_compile is True
    assert Compiling.jit_compile is False
    with pytest.raises(ts.ShimError, match="matrix backend has no mixed_precision option"):
        wrap(Compiling, mixed_precision=True)
