"""Checkpoints, hosts, PyLayer and export on CuPy arrays. Collected with `--device gpu` only."""

import numpy
import pytest
import thinc.api as thinc

import thinc_shims as ts
from tests.reference import close, layer_weights, native, random, same, train

from .device import gradients, parameters
from .models import X

pytestmark = pytest.mark.gpu


def run_of(kit, seed, rate=0.3):
    ts.fix_random_seed(seed)
    model = thinc.chain(ts.wrap(kit.Net(rate=rate)), thinc.Dropout(rate), thinc.Linear(3, 3))
    model.initialize(model.ops.asarray(X))
    return ts.Checkpoint(model=model, optimizer=ts.Adam(0.05))


def trained(run):
    return parameters(train(run.model, run.optimizer, 3, run.model.ops.asarray(X)))


def test_a_run_resumes_exactly(kit, cupy, tmp_path):
    trained(first := run_of(kit, 0))
    first.save(tmp_path / "run.h5")
    expected, second = trained(first), run_of(kit, 1)
    second.restore(tmp_path / "run.h5")
    assert same(trained(second), expected)


def test_a_checkpoint_from_the_gpu_goes_on_on_the_cpu(kit, cupy, tmp_path):
    first = run_of(kit, 0, rate=0.0)
    first.optimizer.eps = 1e-3  # Or Adam would magnify the rounding in BatchNorm's zero gradients.
    trained(first)
    first.save(tmp_path / "run.h5")
    with thinc.use_ops("numpy"):
        second = run_of(kit, 1, rate=0.0)
        second.model.to_cpu()
        second.restore(tmp_path / "run.h5")
        found = trained(second)
    for path, expected in trained(first).items():
        close(found[path], expected, 1e-3)


def expectation(pairs):
    with thinc.use_ops("numpy"):
        Y, backprop = (plain := native(pairs)).begin_update(X)
        return Y, backprop(numpy.ones_like(Y)), sorted(x.sum() for x in gradients(plain).values())


def test_torch_hosts_it(kit, cupy):
    torch, pairs = pytest.importorskip("torch"), layer_weights(4, 6, 3)
    model = ts.wrap(kit.dense(pairs)).initialize(cupy.asarray(X))
    hosted, x = ts.as_torch(model), torch.tensor(X, device="cuda", requires_grad=True)
    (y := hosted(x)).sum().backward()
    Y, dX, sums = expectation(pairs)
    close(y.detach().cpu().numpy(), Y)
    close(x.grad.cpu().numpy(), dX)
    close(numpy.sort([weight.grad.sum().item() for weight in hosted.parameters()]), sums)
    torch.optim.SGD(hosted.parameters(), 0.01).step()
    assert y.is_cuda and model.predict(cupy.asarray(X)).sum() < Y.sum()


def test_jax_hosts_it(kit, cupy):
    jax, pairs = pytest.importorskip("jax"), layer_weights(4, 6, 3)
    hosted = ts.as_jax(ts.wrap(kit.dense(pairs)).initialize(cupy.asarray(X)))
    gradient = jax.grad(lambda params, x: hosted.apply(params, x, training=True).sum(), (0, 1))
    _, dX, sums = expectation(pairs)
    for function in (gradient, jax.jit(gradient)):
        d_params, dx = function(hosted.params, jax.numpy.asarray(X))
        close(numpy.asarray(dx), dX)
        close(numpy.sort([float(x.sum()) for x in d_params.values()]), sums)


def test_a_pylayer_runs_on_cupy(cupy):
    class Reverse(ts.PyLayer):
        @staticmethod
        def forward(ctx, x):
            return x

        @staticmethod
        def backward(ctx, dy):
            return -dy

    Y, backprop = Reverse.as_layer().begin_update(cupy.asarray(X))
    assert (Y.get() == X).all() and (backprop(Y).get() == -X).all()


def test_a_model_on_the_gpu_exports(cupy, tmp_path):
    runtime, torch = pytest.importorskip("onnxruntime"), pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    model = thinc.chain(ts.wrap(torch.nn.Linear(4, 5)), thinc.Softmax(3))
    ts.export(model.initialize(cupy.asarray(X)), tmp_path / "model.onnx", cupy.asarray(X))
    (Y,) = runtime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": random(7, 4)})
    close(Y, model.predict(cupy.asarray(random(7, 4))).get())


def test_an_export_is_checked_without_tf32_and_inside_its_tables(cupy, tmp_path):
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("onnxscript")

    class Positioned(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.positions, self.conv = torch.nn.Embedding(32, 64), torch.nn.Conv1d(64, 64, 3)

        def forward(self, x):
            positions = self.positions(torch.arange(x.shape[1], device=x.device))
            return self.conv((x + positions).mT)

    model, batch = ts.wrap(Positioned()), cupy.asarray(random(2, 16, 64))
    ts.export(model, tmp_path / "model.onnx", batch)
    assert torch.backends.cudnn.allow_tf32 and model.predict(batch).shape == (2, 64, 14)


def test_a_hosted_model_is_not_autocast_and_has_its_ops_in_the_backward_pass(cupy):
    torch, seen = pytest.importorskip("torch"), []

    def forward(model, X, is_train):
        seen.append(torch.is_autocast_enabled("cuda"))
        return X, lambda dY: seen.append(thinc.get_current_ops().name) or dY

    hosted = ts.as_torch(thinc.Model("probe", forward))
    with torch.autocast("cuda"):
        y = hosted(torch.ones(2, 4, device="cuda", requires_grad=True))
    y.sum().backward()
    assert seen == [False, "cupy"]
