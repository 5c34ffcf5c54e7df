import copy
import io
import pickle
import threading

import numpy
import pytest
import thinc.api
import torch
from thinc.api import SGD, Adam, ArgsKwargs, NumpyOps, PyTorchGradScaler
from torch import nn
from torch.utils.checkpoint import checkpoint

import thinc_shims as ts
from tests.kits.torch_kit import Net, Unregistered
from tests.reference import close, random, same, train

X, DY = random(5, 4), random(5, 3)


def at_home(module, X, dY):
    module, tensor = copy.deepcopy(module), torch.tensor(X, requires_grad=True)
    module(tensor).backward(torch.tensor(dY))
    return tensor.grad.numpy(), {name: x.grad.numpy() for name, x in module.named_parameters()}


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


def test_gradients_show_in_grad_and_zero_grad_discards_them():
    module = nn.Linear(4, 3)
    module(torch.ones(4)).sum().backward()
    model, before = ts.wrap(module), module.weight.detach().clone()
    model.begin_update(X)[1](DY)
    close(module.weight.grad.numpy(), DY.T @ X)
    module.zero_grad()
    model.finish_update(Adam())
    assert (module.weight == before).all()


class Checkpointed(nn.Linear):
    def forward(self, X):
        return checkpoint(
            lambda X: super(Checkpointed, self).forward(X).tanh(), X, use_reentrant=True
        )


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: Checkpointed(4, 3), (5, 4)),
        (lambda: nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last), (2, 2, 3, 3)),
        (lambda: nn.Sequential(nn.ReLU(inplace=True), nn.LayerNorm(4)), (5, 4)),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)), (5, 4)),
    ],
)
def test_a_step_follows_torchs_own_gradients(make, shape):
    module, X = make(), random(*shape)
    model = ts.wrap(module)
    dY, before = random(*model.predict(X).shape), ts.parameters(model)
    dX, slopes = at_home(nn.Sequential(Copy(), module), X, dY)
    close(model.begin_update(X)[1](dY), dX)
    model.finish_update(SGD(0.1, grad_clip=0.0))
    for name, value in module.named_parameters():
        close(value.detach().numpy(), before[name] - 0.1 * slopes[f"1.{name}"])


class Copy(nn.Module):
    def forward(self, X):
        return X.clone()


def test_a_model_wholly_in_eval_mode_trains_with_dropout_and_keeps_its_modes():
    net = Net(rate=0.5).eval()
    model = ts.wrap(net)
    assert (model.begin_update(X)[0] != model.begin_update(X)[0]).any()
    assert not any(layer.training for layer in net.modules())
    assert not net.norm.running_mean.any()


def test_threads_that_predict_at_once_get_no_dropout():
    model, results = ts.wrap(Net(rate=0.5)), []
    expected = model.predict(X)
    threads = [
        threading.Thread(target=lambda: results.extend(model.predict(X) for _ in range(100)))
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 400 and all((expected == Y).all() for Y in results)
    assert model.shims[0].module.dropout.training


def test_a_forward_that_fails_midway_leaves_the_statistics():
    module = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(7, 3))
    with pytest.raises(ts.ShimError, match=r"float32 \(5, 4\)"):
        ts.wrap(module).begin_update(X)
    assert not module[0].running_mean.any() and module[0].num_batches_tracked == 0


def test_zero_rows_pass_a_model_that_cannot_take_them():
    class Flatten(nn.Module):
        def forward(self, X):
            return X.view(len(X), -1)

    assert ts.wrap(Flatten()).predict(numpy.zeros((0, 2, 3), "f")).shape == (0, 6)


@pytest.mark.parametrize("scale", [2**16, 2.0**16])
def test_a_mixed_precision_config_trains_on_the_cpu(scale):
    module = nn.Linear(4, 3)
    scaler = PyTorchGradScaler(True, init_scale=scale)
    model = ts.PyTorchWrapper_v2(module, mixed_precision=True, grad_scaler=scaler)
    close(model.begin_update(X)[1](DY), DY @ module.weight.detach().numpy(), 0.03)
    close(ts.gradients(model)["weight"], DY.T @ X, 0.03)
    assert abs(train(model, Adam(0.05), 150).predict(X) - 1).max() < 0.1
    assert module.weight.dtype == torch.float32


def test_array_helpers_copy_and_survive_negative_strides():
    tensor = ts.xp2torch(X[::-1], requires_grad=True)
    array = ts.torch2xp(tensor)
    array += 1
    close(ts.torch2xp(tensor), X[::-1])
    assert tensor.requires_grad and not ts.xp2torch(numpy.arange(3), True).requires_grad


@ts.register("tests.stateful.v1")
class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("cache", torch.zeros(2), persistent=False)
        self.notes = None

    def forward(self, X):
        return self.second(self.first(X))

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        if state == "refused":
            raise ValueError("No.")
        self.notes = state


def test_a_rebuilt_module_has_its_ties_types_frozen_weights_and_extra_state():
    module = Stateful().to(torch.bfloat16)
    module.second.weight, module.count = module.first.weight, torch.tensor(2**60 + 1)
    module.first.bias.requires_grad_(False)
    module.notes = {"shape": (1, 2), 3: b"raw", "tensor": torch.arange(3), "inf": float("inf")}
    data = ts.wrap(module).to_bytes()
    model = ts.wrap(None).from_bytes(data)
    loaded = model.shims[0].module
    assert loaded.second.weight is loaded.first.weight and loaded.count == 2**60 + 1
    assert torch.equal(loaded.first.weight, module.first.weight)
    assert not loaded.first.bias.requires_grad and loaded.second.bias.dtype == torch.bfloat16
    assert repr(loaded.notes) == repr(module.notes) and model.to_bytes() == data


def test_extra_state_that_is_refused_or_cannot_be_stored_changes_nothing():
    module, model = Stateful(), ts.wrap(Stateful())
    module.notes, before = "refused", model.to_bytes()
    with pytest.raises(ts.LoadError, match=r"No\."):
        model.from_bytes(ts.wrap(module).to_bytes())
    assert model.to_bytes() == before
    module.notes = object()
    with pytest.raises(ts.ShimError, match="extra state"):
        ts.wrap(module).to_bytes()


def save_whole(module):
    return pickle.dumps(module)


def load_whole(module, data, device):
    return pickle.loads(data).to(device)


@pytest.mark.parametrize("wrapper", [ts.PyTorchWrapper_v3, thinc.api.PyTorchWrapper_v3])
def test_callbacks_save_and_replace_the_module(wrapper):
    callbacks = {"serialize_model": save_whole, "deserialize_model": load_whole}
    model = train(wrapper(Unregistered(5), **callbacks), Adam(0.1))
    for module in (None, nn.Linear(1, 1)):
        loaded = ts.PyTorchWrapper_v3(module, **callbacks).from_bytes(model.to_bytes())
        close(loaded.predict(X), model.predict(X))
    assert not same(ts.parameters(loaded), ts.parameters(train(loaded.copy(), Adam())))
    with pytest.raises(ts.LoadError, match="deserialize_model"):
        ts.wrap(Unregistered(5)).from_bytes(model.to_bytes())


def test_a_callback_that_fails_midway_changes_nothing():
    def load(module, data, device):
        return module.load_state_dict(torch.load(io.BytesIO(data))) and module

    data = thinc.api.PyTorchWrapper(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))).to_bytes()
    model = ts.PyTorchWrapper_v3(
        nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3)), deserialize_model=load
    )
    before = ts.parameters(model)
    with pytest.raises(ts.LoadError, match="size mismatch"):
        model.from_bytes(data)
    assert same(ts.parameters(model), before)


def test_bytes_from_thincs_wrapper_load_and_damage_to_them_is_found():
    from tests.kits.torch_kit import lazy

    module = Unregistered()
    theirs = train(thinc.api.PyTorchWrapper(module), Adam(0.1))
    data = theirs.to_bytes()
    for fresh in (Unregistered(), lazy()):
        close(ts.PyTorchWrapper(fresh).from_bytes(data).predict(X), theirs.predict(X), 1e-6)
    raw = module.last.weight.detach().numpy().tobytes()
    with pytest.raises(ts.LoadError, match="damaged"):
        ts.wrap(Unregistered()).from_bytes(data.replace(raw, raw[::-1]))
    with pytest.raises(ts.LoadError, match="wrapped instance"):
        ts.wrap(None).from_bytes(data)


def test_a_pickle_in_thincs_bytes_is_not_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "touched").touch, ()

    def serialize(module):
        torch.save({"weight": Touch()}, stream := io.BytesIO())
        return stream.getvalue()

    data = thinc.api.PyTorchWrapper_v3(nn.Linear(4, 3), serialize_model=serialize).to_bytes()
    with pytest.raises(ts.LoadError):
        ts.wrap(nn.Linear(4, 3)).from_bytes(data)
    assert not (tmp_path / "touched").exists()


def scripted(wrapper=ts.TorchScriptWrapper_v1):
    return train(wrapper(torch.jit.script(Unregistered(rate=0.5))), Adam(0.1))


@pytest.mark.parametrize(
    "duplicate",
    [
        lambda model: model.copy(),
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: ts.TorchScriptWrapper_v1().from_bytes(model.to_bytes()),
        lambda model: scripted().from_bytes(model.to_bytes()),
    ],
)
def test_a_torchscript_copy_is_equal_and_keeps_learning(duplicate):
    model = scripted()
    copied, before = duplicate(model), ts.parameters(model)
    close(copied.predict(X), model.predict(X), 1e-6)
    after = ts.parameters(train(copied, Adam(0.1), 2))
    assert (after["first.weight"] != before["first.weight"]).all()
    assert same(ts.parameters(model), before)


def test_torchscript_save_load_save_gives_the_same_bytes():
    data = scripted().to_bytes()
    assert ts.TorchScriptWrapper_v1().from_bytes(data).to_bytes() == data


@pytest.mark.parametrize("wrapper", [ts.TorchScriptWrapper_v1, thinc.api.TorchScriptWrapper_v1])
def test_a_saved_program_runs_only_in_the_torchscript_wrapper(wrapper):
    model = scripted(wrapper)
    for target in (ts.TorchScriptWrapper_v1(), scripted()):
        close(target.from_bytes(model.to_bytes()).predict(X), model.predict(X), 1e-6)
    with pytest.raises(ts.LoadError, match="TorchScriptWrapper_v1"):
        ts.wrap(None).from_bytes(model.to_bytes())


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 3, bidirectional=True),
        lambda: nn.MultiheadAttention(4, 2),
        lambda: nn.TransformerEncoder(
            nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 2
        ),
    ],
)
def test_stock_layers_get_the_mask_that_they_expect(make):
    module = make()
    model = ts.wrap_sequences(module)
    for Ys in (model.predict([X[:2], X]), model.begin_update([X[:2], X])[0]):
        short = torch.tensor(X[:2])
        alone = module(*[short] * (3 if isinstance(module, nn.MultiheadAttention) else 1))
        close(Ys[0], (alone[0] if isinstance(alone, tuple) else alone).detach().numpy())


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_layers_of_a_pretrained_model_drop_the_same_units_twice(reentrant):
    class Dropping(nn.Dropout):
        def forward(self, X):
            return checkpoint(super().forward, X, use_reentrant=reentrant)

    Y, backprop = ts.wrap(Dropping(0.5).eval()).begin_update(X)
    close(backprop(X), Y)
    assert not Y.all()


def test_weights_that_are_views_of_one_memory_both_move_it():
    module = nn.Sequential(nn.Linear(4, 3, False), nn.Linear(3, 4, False))
    module[1].weight = nn.Parameter(module[0].weight.detach().t())
    model, W = ts.wrap(module), module[0].weight.detach().numpy().copy()
    model.begin_update(X)[1](X)
    model.finish_update(SGD(0.01, grad_clip=0.0))
    close(module[0].weight.detach().numpy(), W - 0.02 * W @ X.T @ X)
    _, pending = model.begin_update(X)
    with pytest.raises(ts.ShimError, match="shares its memory"):
        train(model, SGD(0.01))
    assert module[1].weight.data_ptr() == module[0].weight.data_ptr() and pending


def test_a_nan_leaves_no_trace_in_a_frozen_model_or_a_buffer_that_is_replaced():
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.mean = nn.Buffer(torch.zeros(4))

        def forward(self, X):
            self.mean = 0.9 * self.mean + 0.1 * X.detach().mean(0)
            return X

    module = Average()
    with pytest.warns(RuntimeWarning, match="put its statistics back"):
        train(ts.wrap(module), Adam(), X=X * numpy.nan)
    assert not module.mean.any()


def test_a_model_may_resize_its_buffers():
    observer = torch.ao.quantization.PerChannelMinMaxObserver(ch_axis=1)
    ts.wrap(observer).begin_update(X)
    close(observer.max_val.numpy(), X.max(0))


def test_a_compiled_model_keeps_its_recipe_its_paths_and_its_mask():
    model = ts.wrap(torch.compile(Net(5), backend="eager"))
    assert same(ts.parameters(ts.wrap(None).from_bytes(model.to_bytes())), ts.parameters(model))
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0)
    compiled = ts.wrap_sequences(torch.compile(layer, backend="eager"))
    close(compiled.predict([X[:1], X[:2]])[1], layer(torch.tensor(X[:2])).detach().numpy())


def test_a_model_that_reads_its_padding_is_refused_or_warned_of():
    with pytest.raises(ts.ShimError, match="can't pass the mask on to its LSTM"):
        ts.wrap_sequences(nn.Sequential(nn.LSTM(4, 3))).predict([X])
    with pytest.warns(UserWarning, match="changes with the other items"):
        ts.wrap_sequences(nn.Softmax(1)).initialize([X])


def test_a_length_on_the_last_axis_is_not_taken_for_a_width():
    def convolution(length):
        return ts.PyTorchWrapper(nn.Conv1d(2, 3, 2)).initialize(random(5, 2, length))

    assert convolution(12).from_bytes(convolution(10).to_bytes()).has_dim("nO") is None
    assert ts.wrap(nn.Linear(4, 3)).initialize(random(5, 2, 4)).get_dim("nI") == 4


def test_floats_do_not_take_the_type_of_an_embedding():
    module = nn.Linear(4, 3)
    outer = nn.Sequential(nn.Identity(), module)
    outer[0].table = nn.Embedding(2, 2).half()
    assert numpy.isfinite(ts.wrap(outer).predict(X * 1e6)).all()
