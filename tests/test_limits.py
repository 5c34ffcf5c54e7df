"""Values that hold themselves, are very deep, or are small and expand, are refused quickly."""

import collections
import copy
import dataclasses
import warnings

import numpy
import pytest
import torch
from thinc import api as thinc
from thinc.types import ArgsKwargs

import thinc_shims as ts
from thinc_shims import limits, pytree, values
from thinc_shims.checkpoint import schedules
from thinc_shims.spacy.encoders.pytorch import TorchCNN
from thinc_shims.storage import container

X = numpy.ones((2, 2), "float32")


@dataclasses.dataclass
class Box:
    item: object


def nested(leaf, levels, around=lambda x: [x]):
    for _ in range(levels):
        leaf = around(leaf)
    return leaf


def looped(leaf):
    loop = [leaf]
    loop += [loop, {"again": loop}]
    return loop


BAD = {
    "itself": looped,
    "deep": lambda leaf: nested(leaf, 2000),
    "doubling": lambda leaf: nested(leaf, 45, lambda x: [x, x]),
    "wide": lambda leaf: nested(leaf, 3, lambda x: (x,) * 3000),
}
REFUSAL = "holds itself|levels|would be repeated|nested over"


class Giving(torch.nn.Module):
    def __init__(self, make=lambda x: x):
        super().__init__()
        self.linear, self.make = torch.nn.Linear(2, 2), make

    def forward(self, x):
        return self.make(self.linear(x))


def layer(forward=lambda x: x * 2, backward=lambda dy: dy):
    class Op(ts.PyLayer):
        pass

    Op.forward = staticmethod(lambda ctx, x: forward(x))
    Op.backward = staticmethod(lambda ctx, dy: backward(dy))
    return Op


@ts.register("tests.limits.Holder.v1")
class Holder(torch.nn.Module):
    def __init__(self, *held):
        super().__init__()


def tensor():
    return torch.ones(2, 2, requires_grad=True)


ROUTES = {
    "X": lambda bad: ts.wrap(Giving()).predict(bad(X)),
    "initialize": lambda bad: ts.wrap(Giving()).initialize(bad(X)),
    "Y of initialize": lambda bad: ts.wrap(Giving(bad)).initialize(X, bad(X)).predict(X),
    "sequences": lambda bad: ts.wrap_sequences(Giving(bad)).predict([X]),
    "dY": lambda bad: ts.wrap(Giving()).begin_update(X)[1](bad(X)),
    "outputs": lambda bad: ts.wrap(Giving(bad)).predict(X),
    "outputs in training": lambda bad: ts.wrap(Giving(bad)).begin_update(X),
    "PyLayer arguments": lambda bad: layer().apply(bad(tensor())),
    "PyLayer outputs": lambda bad: layer(bad).apply(tensor()),
    "PyLayer as a layer": lambda bad: layer().as_layer().predict([bad(X)]),
    "host": lambda bad: ts.as_torch(thinc.Linear(2, 2).initialize())(bad(tensor())),
    "signature": lambda bad: ts.signature(ts.wrap(Giving()), bad(X)),
    "signature of outputs": lambda bad: ts.signature(ts.wrap(Giving(bad)), X),
    "signature of a native layer": lambda bad: ts.signature(
        thinc.Model("giving", lambda _, X, is_train: (bad(X), lambda dY: X)), X
    ),
    "export": lambda bad: ts.export(ts.wrap(Giving()), "model.onnx", bad(X)),
    "recipe": lambda bad: Holder(bad(1)),
    "cfg": lambda bad: ts.PyTorchShim(Giving(), config={"x": bad(1)}).to_bytes(),
}


@pytest.mark.parametrize("bad", BAD)
@pytest.mark.parametrize("route", ROUTES)
def test_every_route_names_the_cause(route, bad, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ts.ShimError, match=REFUSAL):
        ROUTES[route](BAD[bad])


@pytest.mark.parametrize("name", ["keras", "jax", "paddle"])
def test_the_other_frameworks_refuse_inputs_and_outputs_too(name):
    if name == "keras":
        keras = pytest.importorskip("keras")
        make = lambda give: keras.layers.Lambda(give, output_shape=(2,))  # noqa: E731
    elif name == "jax":
        pytest.importorskip("jax")
        make = lambda give: ts.JaxWrapper(lambda _, x: give(x), {})  # noqa: E731
    else:
        paddle = pytest.importorskip("paddle")
        make = lambda give: type("L", (paddle.nn.Layer,), {"forward": lambda _, x: give(x)})()  # noqa: E731
    for bad in BAD.values():
        for give, given in [(lambda x: x, bad(X)), (bad, X)][: 1 if name == "keras" else 2]:
            model = make(give) if name == "jax" else ts.wrap(make(give))
            with pytest.raises(ts.ShimError, match=REFUSAL):
                model.begin_update(given)


@pytest.mark.parametrize(
    "around", [lambda x: [x], lambda x: {"a": x}, Box, lambda x: ArgsKwargs((x,), {})]
)
def test_each_walk_takes_the_stated_depth_and_no_more(around):
    walks = [
        lambda x: pytree.leaves(x, bool),
        lambda x: pytree.flatten(x, bool),
        lambda x: list(pytree.named_leaves(x, "X")),
        lambda x: pytree.fingerprint(x, id),
    ]
    for walk in walks:
        walk(nested(1, limits.MAX_NESTING, around))
        with pytest.raises(ts.ShimError, match="over 100 levels"):
            walk(nested(1, limits.MAX_NESTING + 1, around))


def test_shared_parts_within_the_limit_are_ordinary():
    shared = nested(X, 8, lambda x: (x, x))
    assert len(pytree.leaves(shared, lambda leaf: leaf is X)) == 256
    assert values.decode(values.encode([[0] * 9] * 99, "x")) == [[0] * 9] * 99


def test_a_compiled_pylayer_takes_many_containers():
    class Sum(ts.PyLayer):
        @staticmethod
        def forward(ctx, items):
            return sum([x for (x,) in items])

        @staticmethod
        def backward(ctx, dy):
            return [(dy,)] * 20

    def function(x):
        return Sum.apply([(x * n,) for n in range(20)]).sum()

    torch.compile(function, fullgraph=True, backend="eager")(x := tensor()).backward()
    assert (x.grad == 190).all()


@pytest.fixture
def file(tmp_path):
    return tmp_path / "saved.h5"


@pytest.mark.parametrize(
    "make",
    [
        lambda: nested(1, 100_000),
        lambda: nested(1, 2000, Box),
        lambda: nested(1, 2000, lambda x: {"a": x}),
        lambda: BAD["doubling"](1),
        lambda: BAD["wide"](1),
        lambda: nested(1, 45, lambda x: collections.deque([x, x])),
    ],
)
def test_a_checkpoint_refuses_such_objects(make, file):
    with pytest.raises(ts.ShimError, match=REFUSAL):
        ts.Checkpoint(state=make()).save(file)
    assert not file.exists()


def test_a_checkpoint_keeps_a_loop_and_reads_a_repeated_array_once(file):
    ts.Checkpoint(loop=looped(1), many=[numpy.arange(9)] * 1000).save(file)
    (run := ts.Checkpoint(loop=looped(2), many=[])).restore(file)
    assert run.loop[0] == 1 and run.loop[1] is run.loop
    assert run.many[0] is run.many[999] and run.many[0].tolist() == list(range(9))


def edit(file, kind, change):
    with container.load(file, kind) as saved:
        meta, tensors = copy.deepcopy(saved.meta), {x: saved.read(x) for x in saved.tensors}
    change(meta)
    container.dump(file, kind, meta, tensors, saved.aliases)


SCHEDULE = "optimizer/schedules/learn_rate"


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        *[(SCHEDULE, {"steps": n}) for n in (10**12, -1, 1.5, float("inf"))],
        *[(SCHEDULE, {"updates": n, "start": "elsewhere"}) for n in (10**12, float("nan"))],
        *[("model", {"dims": {"nO": n}}) for n in (10**12, "3")],
        ("step", {"value": {"$": "scalar", "dtype": "V", "value": 10**12}}),
    ],
)
def test_a_number_in_a_checkpoint_cannot_ask_for_great_work(path, fields, file):
    def run():
        optimizer = thinc.Adam(thinc.decaying(0.1, 1e-4))
        return ts.Checkpoint(model=thinc.Linear(), optimizer=optimizer, step=0)

    run().save(file)
    edit(file, "checkpoint", lambda meta: meta["objects"][path].update(fields))
    with pytest.raises(ts.LoadError, match=r"20,000,000|at most|no number"):
        run().restore(file)


def test_saving_a_schedule_beyond_the_limit_warns(file, monkeypatch):
    monkeypatch.setattr(schedules, "MAX_POSITION", 1)
    run = ts.Checkpoint(optimizer=thinc.Adam(thinc.decaying(0.1, 1e-4)))
    for action in ("error", "always"):
        run.optimizer.step_schedules()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter(action)
            run.save(file)
    assert "has taken over 1 steps" in str(caught[0].message)
    run.restore(file)


@pytest.mark.parametrize(
    ("shape", "dtype", "count"),
    [
        ([10**6, 10**6], "float32", 1),
        ([2**70], "float32", 1),
        ([-1, 2], "float32", 1),
        ([1.5], "float32", 1),
        (None, "float32", 1),
        ([1] * 60, "float32", 1),
        ([0, 10**12], "float32", 1),
        ([2**27], "float32", 3),
        ([1, 2], "float32", 20_000),
        ([1], "(40000,40000)u1", 1),
        ([1], "object", 1),
    ],
)
def test_a_saved_example_cannot_ask_for_great_work(shape, dtype, count, file):
    flax = pytest.importorskip("flax.linen")
    ts.wrap(flax.Dense(2)).initialize(X).shims[0].to_disk(file)
    spec = [{"$": "tensor", "dtype": dtype, "shape": shape}] * count
    edit(file, "shim", lambda meta: meta["inputs"].update(args=spec))
    with pytest.raises(ts.LoadError, match=r"saved example input has|no number"):
        ts.wrap(flax.Dense(2)).shims[0].from_disk(file)


@pytest.mark.parametrize("sizes", [{"depth": 10**9}, {"width": 10**6}, {"window_size": 10**10}])
def test_a_saved_recipe_cannot_ask_for_a_huge_example_encoder(sizes, file):
    ts.wrap(TorchCNN(2)).shims[0].to_disk(file)
    edit(file, "shim", lambda meta: meta["architecture"]["kwargs"].update(sizes))
    with pytest.raises(ts.LoadError, match="at most 1,000 layers"):
        ts.PyTorchWrapper(None).shims[0].from_disk(file)


def test_a_saved_shim_cannot_ask_for_many_copies_of_one_array(file):
    ts.PyTorchShim(Giving(), config={"x": [X]}).to_disk(file)
    edit(file, "shim", lambda meta: meta["config"].update(x=meta["config"]["x"] * 1000))
    with pytest.raises(ts.LoadError, match="twice"):
        ts.PyTorchShim(Giving()).from_disk(file)


def test_recipes_that_hold_recipes_are_limited(file, monkeypatch):
    with pytest.raises(ts.ShimError, match="levels deep"):
        nested(1, 1000, Holder)
    monkeypatch.setattr("thinc_shims.registry.recipes.MAX_MODELS", 100)
    with pytest.raises(ts.ShimError, match="over 100 models"):
        nested(1, 45, lambda x: Holder(x, x))
    data = ts.wrap(nested(1, 6, lambda x: Holder(x, x))).to_bytes()
    monkeypatch.setattr("thinc_shims.registry.recipes.MAX_MODELS", 10)
    with pytest.raises(ts.LoadError, match="over 10 models"):
        ts.PyTorchWrapper(None).from_bytes(data)
