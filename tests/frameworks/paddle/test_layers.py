from concurrent.futures import ThreadPoolExecutor

import numpy
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from thinc.api import SGD, Adam, ArgsKwargs

from tests.conformance.models import DY, W, X
from tests.conformance.test_copies import COPIERS
from tests.kits import paddle_kit as kit
from tests.reference import close, random, same, train
from thinc_shims import PaddleWrapper, ShimError, gradients, parameters, wrap

from .models import Cubed, First, at_home, check, check_backprop

STEPS, D_STEPS = random(2, 5, 4), random(2, 5, 3)


def test_a_pylayer_runs_its_own_backward_at_the_weights_of_its_forward():
    layer = Cubed()
    expected, model = at_home(layer, X, DY), PaddleWrapper(layer)
    _, late = model.begin_update(X)
    check(model, X, DY, expected)
    model.finish_update(SGD(0.1))
    check_backprop(model, late, DY, expected)


def test_one_tensor_as_two_gradients_steps_both_weights():
    class Add(paddle.autograd.PyLayer):
        forward = staticmethod(lambda ctx, a, b: a + b)
        backward = staticmethod(lambda ctx, dY: (dY, dY))

    def descend(key, weights, gradient):
        weights -= gradient
        gradient *= 0
        return weights, gradient

    model = wrap(kit.custom(lambda F, w, X: X @ Add.apply(w.W, w.V), W=W, V=W))
    model.begin_update(X)[1](DY)
    model.finish_update(descend)
    for value in parameters(model).values():
        close(value, W - X.T @ DY)


def test_weights_inside_recompute_get_their_gradient():
    inner = nn.Linear(4, 3)
    layer = kit.custom(lambda F, w, X: recompute(w.inner, X, preserve_rng_state=False))
    layer.inner = inner
    model = wrap(layer)
    close(model.begin_update(X)[1](DY), DY @ inner.weight.numpy().T)
    close(gradients(model)["inner.weight"], X.T @ DY)


def test_a_gradient_from_training_at_home_is_neither_used_nor_lost():
    layer = kit.custom(lambda F, w, X: X @ w.W, W=W)
    layer(paddle.to_tensor(X)).backward(paddle.to_tensor(5 * DY))
    model = wrap(layer)
    model.begin_update(X)[1](DY)
    close(gradients(model)["W"], X.T @ DY)
    close(layer.W.grad.numpy(), 5 * X.T @ DY)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.SimpleRNN])
def test_an_rnn_trains_copies_and_loads(kind):
    layer = First(kind(4, 3, num_layers=2))
    expected, model = at_home(layer, STEPS, D_STEPS), wrap(layer, retain_graph=True)
    assert len(parameters(model)) == 8
    _, late = model.begin_update(STEPS)
    check(model, STEPS, D_STEPS, expected)
    model.finish_update(SGD(0.1))
    for _ in range(2):
        check_backprop(model, late, D_STEPS, expected)
    model.finish_update(SGD(0.1))
    expected = at_home(layer, STEPS, D_STEPS)
    loaded = wrap(First(kind(4, 3, num_layers=2))).from_bytes(model.to_bytes())
    for other in (loaded, *(copier(model) for copier in COPIERS.values())):
        check(other, STEPS, D_STEPS, expected)
        other.finish_update(SGD(0.1))
        assert abs(other.predict(STEPS) - expected[0]).max() > 0.01
    close(model.predict(STEPS), expected[0])


@pytest.mark.parametrize("frozen", [1, 4])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_an_rnn_with_frozen_weights_passes_the_gradient_on(kind, frozen):
    layer = First(kind(4, 3))
    Y, dX, found = at_home(layer, STEPS, D_STEPS)
    for path, parameter in list(layer.named_parameters())[:frozen]:
        parameter.trainable = False
        del found[path]
    check(wrap(layer), STEPS, D_STEPS, (Y, dX, found))
    assert sum(x.stop_gradient for x in layer.parameters()) == frozen
    assert all(x.grad is None for x in layer.parameters())


def test_two_forwards_of_an_rnn_keep_their_own_dropout():
    layer = First(nn.LSTM(4, 3, num_layers=2, dropout=0.5))
    model = wrap(layer)
    paddle.seed(1)
    expected = at_home(layer, STEPS, D_STEPS)
    paddle.seed(1)
    _, backprop = model.begin_update(STEPS)
    model.begin_update(STEPS)
    check_backprop(model, backprop, D_STEPS, expected)


def test_an_rnn_gives_no_rows_for_no_rows():
    assert wrap(First(nn.GRU(4, 3))).predict(STEPS[:0]).shape == (0, 5, 3)


def test_an_rnn_refuses_an_empty_input_that_has_a_final_state():
    with pytest.raises(ShimError, match="empty input"):
        wrap(nn.LSTM(4, 3)).begin_update(STEPS[:, :0])


@pytest.mark.parametrize("wrong", [-1, 9000])
def test_a_length_outside_the_batch_is_refused(wrong):
    with pytest.raises(ShimError, match="range 0 to 5"):
        wrap(nn.LSTM(4, 3)).predict({"inputs": STEPS, "sequence_length": numpy.array([5, wrong])})


@pytest.mark.parametrize("wrong", [-1, 4, 10**9])
@pytest.mark.parametrize("padding", [None, 0])
def test_an_id_outside_an_embedding_is_refused(wrong, padding):
    model = wrap(nn.Embedding(4, 3, padding_idx=padding))
    with pytest.raises(ShimError, match="range 0 to 3"):
        model.predict(numpy.array([1, wrong]))
    assert not model.shims[0].module._forward_pre_hooks


def test_the_padding_row_of_a_sparse_embedding_gets_no_gradient():
    model = wrap(nn.Embedding(4, 3, padding_idx=0, sparse=True))
    model.begin_update(numpy.array([0, 1, 1, 2, 0]))[1](DY)
    close(gradients(model)["weight"], [[0] * 3, DY[1] + DY[2], DY[3], [0] * 3])


def test_sparse_gradients_with_repeated_rows_add_up():
    layer = kit.custom(lambda F, w, ids: nn.functional.embedding(ids, w.W, sparse=True), W=W)
    model = wrap(layer)
    for _ in range(2):
        model.begin_update(numpy.array([3, 1, 1, 3, 3]))[1](DY)
    close(gradients(model)["W"] / 2, [[0] * 3, DY[1] + DY[2], [0] * 3, DY[[0, 3, 4]].sum(0)])


@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.spectral_norm])
@pytest.mark.parametrize("how", COPIERS)
def test_a_normalised_weight_trains_and_copies(norm, how):
    model = train(wrap(norm(nn.Linear(4, 3))), Adam(0.1))
    copied = COPIERS[how](model)
    close(train(copied, Adam(0.1)).predict(X), train(model, Adam(0.1)).predict(X))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_half_model_keeps_its_types_and_updates_its_statistics(dtype):
    net, twin = kit.Net(), kit.Net()
    twin.set_state_dict(net.state_dict())
    net.to(dtype=dtype)
    types = [parameter.dtype for parameter in net.parameters()]
    close(train(wrap(net), SGD(0.01)).predict(X), train(wrap(twin), SGD(0.01)).predict(X), 0.05)
    close(net.norm._mean.astype("float32").numpy(), kit.statistics(twin), 0.01)
    assert [parameter.dtype for parameter in net.parameters()] == types


def test_a_layer_that_builds_on_its_first_call_loads():
    class Late(nn.Layer):
        def _build_once(self, X):
            self.inner = nn.Linear(X.shape[1], 3)

        def forward(self, X):
            return self.inner(X)

    model = train(wrap(Late()), Adam(0.1))
    close(wrap(Late()).from_bytes(model.to_bytes()).predict(X), model.predict(X))


def test_weights_that_were_saved_tied_are_tied_again():
    saved, fresh = (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(2))
    saved[1].weight = saved[0].weight
    wrap(fresh).from_bytes(wrap(saved).to_bytes())
    assert fresh[1].weight is fresh[0].weight


def test_a_layers_own_eval_is_called_and_no_mode_leaks():
    class Own(kit.Unregistered):
        def eval(self):
            calls.append("eval")
            return super().eval()

    calls, net = [], Own()
    net.train()
    net.dropout.training = False
    wrap(net).predict(X)
    assert calls == ["eval"] and net.training and net.norm.training and not net.dropout.training
    assert paddle.base.framework._dygraph_tracer()._train_mode


def test_a_converter_may_name_the_arguments_of_backward():
    def convert_outputs(model, outputs, is_train):
        Y = outputs[1]
        return Y.numpy(), lambda dY: ArgsKwargs((Y,), {"grad_tensors": paddle.to_tensor(dY)})

    layer = nn.Linear(4, 3)
    check(wrap(layer, convert_outputs=convert_outputs), X, DY, at_home(layer, X, DY))


def test_views_come_out_with_their_values():
    model = wrap(kit.custom(lambda F, w, X: (X.T, X[1:, ::2], X[::-1], X[:1].expand([3, 4]))))
    expected = (X.T, X[1:, ::2], X[::-1], X[[0, 0, 0]])
    for found, value in zip(model.predict(X), expected, strict=True):
        close(found, value)


def test_swapping_weights_many_times_leaves_no_chain_of_owners():
    optimizer = Adam(0.1)
    layer = nn.Linear(4, 3, bias_attr=False)
    model = train(wrap(layer), optimizer)
    before = parameters(model)
    for _ in range(5000):
        with model.use_params(optimizer.averages):
            pass
    assert same(parameters(model), before)


def test_threads_predict_alike():
    model = train(wrap(kit.Net(rate=0.5)), Adam())
    with ThreadPoolExecutor(3) as pool:
        for Y in pool.map(model.predict, [X] * 20):
            close(Y, model.predict(X))
