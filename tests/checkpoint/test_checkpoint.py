"""What a checkpoint holds, and how a restore checks it."""

import collections
import copy
import dataclasses
import json
import signal
import tracemalloc
from pathlib import Path

import catalogue
import h5py
import numpy
import pytest
import torch
from thinc.api import SGD, Adam, HashEmbed, Linear, Optimizer, chain
from thinc.model import deserialize_attr, serialize_attr

import thinc_shims as ts
from tests import kits, reference
from tests.checkpoint.runs import DATA, make, outcome, train
from tests.kits import torch_kit
from tests.manual import run_code
from tests.reference import same
from thinc_shims.cli import main
from thinc_shims.storage import container

GOLDEN = Path(__file__).with_name("checkpoint1.h5")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "run.h5"


class Counter:
    def __init__(self, count, limit=100):
        self.count, self.limit = count, limit


class CounterSaver:
    def accepts(self, obj):
        return isinstance(obj, Counter)

    def get_state(self, obj):
        return {"count": obj.count}

    def set_state(self, obj, state):
        obj.count = state["count"]
        if obj.count > obj.limit:
            raise OverflowError("too many")


@pytest.fixture
def saver(monkeypatch):
    monkeypatch.setitem(catalogue.REGISTRY, (*ts.registry.savers.namespace, "c.v1"), CounterSaver)


def stored(file):
    with container.load(file, "checkpoint") as opened:
        return opened


def test_keys_are_paths_and_equal_runs_give_equal_files(file):
    train(make(["torch"]), 2).save(file)
    train(make(["torch"]), 2).save(file.with_name("other"))
    assert file.read_bytes() == file.with_name("other").read_bytes()
    run = train(make(["torch"]), 2)
    with h5py.File(file) as plain:
        for path, array in ts.parameters(run.model).items():
            name = f"model/{path}".replace("/", "%2F")
            assert (plain[f"tensors/{name}"][()] == array).all()
            assert plain[f"tensors/optimizer%2Fmom2%2F{name}"].size == array.size


def test_shared_objects_are_stored_once_and_found_under_either_name(file):
    module, head = torch.nn.Linear(4, 4), Linear(4, 4).initialize()
    model, optimizer = chain(ts.wrap(module), ts.wrap(module), head), Adam()
    reference.train(model, optimizer)
    ts.Checkpoint(model=model, head=head, optimizer=optimizer).save(file)
    tensors = [name for name, info in stored(file).tensors.items() if info.nbytes == 64]
    assert len(tensors) == 2 * 4  # Two matrices, each with two moments and an average.

    alone, fresh = Linear(4, 4).initialize(), Adam()
    restored = ts.Checkpoint(head=alone, optimizer=fresh).restore(file, strict=False)
    assert same(ts.parameters(alone), ts.parameters(head))
    assert (fresh.mom1[alone.id, "W"] == optimizer.mom1[head.id, "W"]).all()
    assert not restored.missing
    assert {"model/0/weight", "optimizer/mom1/model/0/weight"} <= set(restored.unused)
    # In another order, the other name comes first.
    assert not ts.Checkpoint(optimizer=optimizer, head=head, model=model).restore(file).unused


def test_weights_that_are_tied_only_here_are_refused_and_only_there_are_reported(file):
    first, second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    ts.Checkpoint(model=chain(ts.wrap(first), ts.wrap(second))).save(file)
    with pytest.raises(ts.LoadError, match="tied to 'model/0/weight'"):
        ts.Checkpoint(model=chain(ts.wrap(first), ts.wrap(first))).restore(file)
    layer, twins = Linear(2, 2).initialize(), [Linear(2, 2).initialize() for _ in "ab"]
    ts.Checkpoint(layers=[layer, layer]).save(file)
    with pytest.warns(UserWarning, match="saved as one layer"):
        ts.Checkpoint(layers=twins).restore(file)
    assert all(same(ts.parameters(twin), ts.parameters(layer)) for twin in twins)
    assert twins[0].get_param("W") is not twins[1].get_param("W")


def test_plain_state_comes_back_in_place_with_its_types(file):
    state = {
        "numbers": [1, 2.5, float("inf"), 2**80, numpy.float32(0.1), True, None],
        "keys": {1: "a", "1": "b", (2, 3): {b"\0\xff"}, "$": "é/\ud800"},
        "counts": collections.Counter("aab"),
        "recent": collections.deque([1, 2], maxlen=2),
        "order": numpy.arange(3),
    }
    ts.Checkpoint(state=state, step=7, name="run").save(file)
    numbers, order = [0], numpy.zeros(3, int)
    live = {"numbers": numbers, "counts": collections.Counter("xa"), "order": order, "stale": 1}
    checkpoint = ts.Checkpoint(state=live, step=0, name=None)
    checkpoint.restore(file)
    assert repr(live) == repr(state)
    assert live["numbers"] is numbers and live["order"] is order
    assert (checkpoint.step, checkpoint.name) == (7, "run")


def test_a_list_that_is_in_two_places_gets_both_values(file):
    ts.Checkpoint(rows=[[1], [2]]).save(file)
    rows = [[]] * 2
    ts.Checkpoint(rows=rows).restore(file)
    assert rows == [[1], [2]]


def test_lists_dicts_dataclasses_and_cycles_are_walked(file):
    @dataclasses.dataclass
    class Trainer:
        parts: dict
        epoch: int

    def trainer(epoch):
        parts = {"a/b": [Linear(2, 2).initialize()], 1: (Linear(3, 2).initialize(),), "1": epoch}
        parts["self"] = parts
        return Trainer(parts, epoch)

    saved, live = trainer(4), trainer(0)
    ts.Checkpoint(trainer=saved).save(file)
    assert "trainer/parts/a%2Fb/0/W" in ts.Checkpoint(trainer=live).restore(file).matched
    assert live.epoch == live.parts["1"] == 4
    for key in ("a/b", 1):
        assert same(ts.parameters(live.parts[key][0]), ts.parameters(saved.parts[key][0]))


def test_attributes_of_layers_come_back(file):
    class Table:
        def __init__(self, text):
            self.text = text

    serialize_attr.register(Table)(lambda _, value, name, model: value.text.encode())
    deserialize_attr.register(Table)(lambda _, value, name, model: Table(value.decode()))
    saved, live = (HashEmbed(2, 50).initialize() for _ in "ab")  # Each hashes with its own id.
    saved.attrs.update(table=Table("saved"), unseen={1})
    live.attrs.update(table=Table("live"), unseen={1, 2})
    ts.Checkpoint(model=saved).save(file)
    ts.Checkpoint(model=live).restore(file)
    ids = numpy.arange(9, dtype="uint64")
    assert (live.predict(ids) == saved.predict(ids)).all()
    assert (live.attrs["table"].text, live.attrs["unseen"]) == ("saved", {1})


class Counts(dict):
    total = width = None


serialize_attr.register(Counts)(lambda _, value, name, model: str(value.total).encode())


@deserialize_attr.register(Counts)
def _load_counts(own, data, name, model):
    own.total, own.width = data.decode(), (model.maybe_get_dim("nO"), model.attrs["unit"])
    if own.total == "bad":
        raise ValueError("no such total")
    return own


class Words(list):
    pass


deserialize_attr.register(Words)(lambda _, data, name, model: Words(["loaded", len(data)]))


def with_hooks(total, unit, *sizes):
    model = Linear(*sizes).initialize() if sizes else Linear()
    model.attrs.update(unit=unit, counts=Counts(), words=Words(unit))
    model.attrs["counts"].total = total
    return model


def test_hooks_on_attributes_run_as_in_from_bytes_even_for_plain_data(file):
    ts.Checkpoint(model=(saved := with_hooks("7", "saved", 3, 2))).save(file)
    ts.Checkpoint(model=(live := with_hooks("1", "own"))).restore(file)
    for model in (live, with_hooks("1", "own").from_bytes(saved.to_bytes())):
        assert vars(model.attrs["counts"]) == {"total": "7", "width": (3, "saved")}
        assert model.attrs["words"] == ["loaded", 11]


def test_a_hook_that_fails_leaves_the_layer_as_it_was(file):
    ts.Checkpoint(model=with_hooks("bad", "saved", 3, 2)).save(file)
    before = dict((live := with_hooks("1", "own")).attrs)
    with pytest.raises(ts.LoadError, match="no such total"):
        ts.Checkpoint(model=live).restore(file)
    assert all(live.attrs[name] is item for name, item in before.items())
    assert live.attrs["counts"].total == "1" and live.has_dim("nO") is None


def test_a_subclass_keeps_its_own_state_and_the_users_keys(file):
    class Lookahead(Optimizer):
        def __init__(self):
            super().__init__(0.1)
            self.slow, self._calls = {}, 0

        def __call__(self, key, weights, gradient):
            self._calls += 1
            self.slow.setdefault(key, weights.copy())
            return super().__call__(key, weights, gradient)

    run, live = make(), make(seed=1)
    run.optimizer, live.optimizer = Lookahead(), Lookahead()
    start = run.model.layers[0].get_param("W").copy()
    train(run, 2).optimizer.learn_rate = 0.03
    Optimizer.__call__(run.optimizer, "bias", numpy.ones(2, "f"), numpy.ones(2, "f"))
    run.save(file)
    live.restore(file)
    assert (live.optimizer.slow[live.model.layers[0].id, "W"] == start).all()
    assert (live.optimizer._calls, live.optimizer.learn_rate) == (4, 0.03)
    assert (live.optimizer.mom1["bias"] == run.optimizer.mom1["bias"]).all()


def test_state_of_a_model_that_was_left_out_is_reported(file):
    with pytest.warns(UserWarning, match="2 weights that are in no model"):
        ts.Checkpoint(optimizer=train(make(), 1).optimizer).save(file)


def test_a_partial_restore_is_asked_for_and_says_what_it_did(file):
    body = Linear(4, 4).initialize()
    ts.Checkpoint(model=chain(body, ts.wrap(torch.nn.Linear(4, 2))), old=1).save(file)
    model = chain(Linear(), Linear(7))
    checkpoint = ts.Checkpoint(model=model, new=2)
    with pytest.raises(ts.LoadError, match=r"Not in the file: .*'new'.*'old'.*strict=False"):
        checkpoint.restore(file)
    assert not ts.parameters(model)
    restored = checkpoint.restore(file, strict=False)
    assert restored.matched == ("model/0/W", "model/0/b")
    assert set(restored.missing) == {"new", "model/1/W", "model/1/b"}
    assert set(restored.unused) == {"model/1/weight", "model/1/bias", "old"}
    assert model.initialize(DATA).predict(DATA).shape == (40, 7)
    assert same(ts.parameters(model.layers[0]), ts.parameters(body))


def wider(run):
    run.model.layers[2] = ts.wrap(kits.load("torch").Net(width=7))


FAULTS = {
    r"'model/2/first.weight'.*\(6, 4\).*\(7, 4\)": wider,
    r"'model/3/W'.*\(4, 3\).*\(4, 5\)": lambda run: run.model.layers.__setitem__(
        3, Linear(4, 5).initialize()
    ),
    "saved from Adam with averages, but this is SGD": lambda run: setattr(run, "optimizer", SGD(1)),
    "saved as a dict, which can't be put into this list": lambda run: setattr(run, "state", []),
    "saved as a custom, but here it is a Model": lambda run: setattr(run, "last", Linear()),
    "'last': OverflowError: too many": lambda run: setattr(run.last, "limit", 4),
}


@pytest.mark.filterwarnings("ignore:.*in no model")
@pytest.mark.parametrize("message", FAULTS, ids=range(len(FAULTS)))
def test_a_refused_restore_changes_nothing(message, file, saver):
    run = train(make(["torch"]), 3)
    run.first, run.last = Counter(5), Counter(5)
    run.save(file)
    live = train(make(["torch"], seed=1), 1)
    live.first, live.last = Counter(0), Counter(0)
    optimizer = live.optimizer
    FAULTS[message](live)

    def snapshot():
        live.save(file.with_name("snapshot"))
        return file.with_name("snapshot").read_bytes(), copy.deepcopy(optimizer.nr_update)

    before = snapshot()
    with pytest.raises(ts.LoadError, match=f"{message}.*Nothing was changed"):
        live.restore(file)
    assert snapshot() == before


def test_a_refused_restore_leaves_a_lazy_model_unbuilt(file):
    ts.Checkpoint(model=ts.wrap(torch.nn.Linear(4, 2)), step=1).save(file)
    lazy = torch.nn.LazyLinear(2)
    with pytest.raises(ts.LoadError, match="Only in the file: 'step'"):
        ts.Checkpoint(model=ts.wrap(lazy)).restore(file)
    assert lazy.has_uninitialized_params()


def test_ctrl_c_waits_until_everything_is_restored(file, saver, monkeypatch):
    run = train(make(), 2)
    run.counter = Counter(1)
    run.save(file)
    live = make(seed=1)
    live.counter = Counter(0)
    monkeypatch.setattr(CounterSaver, "set_state", lambda *_: signal.raise_signal(signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        live.restore(file)
    signal.signal(signal.SIGINT, previous)
    assert outcome(live) == outcome(run)


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ({"model": torch.nn.Linear(1, 1)}, "'model', a torch.*wrap"),
        ({"state": {"x": [Counter(1)]}}, "'state/x/0'.*register a saver"),
        ({"state": numpy.array(["text"])}, "can't hold 'state'"),
        ({"pair": (Linear(), 1)}, "'pair/1'.*Put it in a list"),
        ({"save": 1}, "another name"),
    ],
)
def test_what_could_not_be_restored_is_refused(objects, message, file):
    with pytest.raises(ts.ShimError, match=message):
        ts.Checkpoint(**objects).save(file)
    assert not file.exists()


def test_other_files_and_newer_versions_are_refused(file):
    ts.wrap(None).shims[0].to_disk(file)
    with pytest.raises(ts.LoadError, match="holds a 'shim'"):
        ts.Checkpoint().restore(file)
    container.dump(file, "checkpoint", {"version": 3}, {})
    with pytest.raises(ts.LoadError, match=r"version 3.*Upgrade"):
        ts.Checkpoint().restore(file)
    container.dump(file, "checkpoint", {"version": 1, "objects": {}, "links": {}}, {})
    with pytest.raises(ts.LoadError, match="Nothing was changed"):
        ts.Checkpoint().restore(file)
    with pytest.raises(ts.ShimError, match="not None"):
        ts.Checkpoint().restore(None)


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    ts.Checkpoint(step=1).save("~/my run.h5")
    assert ts.Checkpoint(step=0).restore("~/my run.h5").path == str(tmp_path / "my run.h5")


def test_saving_copies_no_weights(file):
    model, optimizer = Linear(1000, 1000).initialize(), Adam()
    reference.train(model, optimizer, X=numpy.ones((1, 1000), "f"))
    tracemalloc.start()
    ts.Checkpoint(model=model, optimizer=optimizer).save(file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 16e6 < file.stat().st_size < 16.2e6 and peak < 1.6e6


def test_a_file_of_version_1_resumes():
    """Never write it again. It is `train(make(["torch"]), 3)`."""
    resumed, expected = make(["torch"], seed=1), train(make(["torch"]), 5)
    resumed.restore(GOLDEN)
    reference.close(train(resumed, 2).state["losses"], expected.state["losses"])
    assert resumed.optimizer.learn_rate == expected.optimizer.learn_rate


def test_inspect_shows_a_checkpoint(capsys):
    assert main(["inspect", str(GOLDEN)]) == 0
    text = capsys.readouterr().out
    for line in ["kind: checkpoint", 'shim framework="torch" class="Net"', "schedule steps=3"]:
        assert line in text
    assert main(["inspect", str(GOLDEN), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    state = next(each for each in report["objects"] if each["path"] == "state")
    assert len(state["value"]["losses"]) == 3
    assert "optimizer/mom1/model/2/first.weight" in [each["name"] for each in report["tensors"]]


def test_the_code_in_the_manual_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(catalogue, "REGISTRY", dict(catalogue.REGISTRY))
    first = ts.parameters(run_code("docs/checkpoints.md").model)
    max(Path("run").glob("*.h5")).unlink()
    assert same(ts.parameters(run_code("docs/checkpoints.md").model), first)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda net: net.first.requires_grad_(False), "'model/first.weight' was frozen"),
        (lambda net: net.norm.eval(), "other layers in eval mode"),
    ],
)
def test_freezing_and_modes_that_differ_get_a_warning(change, message, tmp_path, recwarn):
    nets = [torch_kit.Net() for _ in range(3)]
    first, same, other = (ts.Checkpoint(model=ts.wrap(net)) for net in nets)
    change(nets[0]), change(nets[1])
    first.save(tmp_path / "run.h5")
    same.restore(tmp_path / "run.h5")
    assert not recwarn
    with pytest.warns(UserWarning, match=message):
        other.restore(tmp_path / "run.h5")


@pytest.mark.parametrize(
    "make", [lambda: ts.wrap(torch_kit.Net()), lambda: Linear(3, 4).initialize()]
)
def test_an_optimizer_is_not_saved_beside_its_averages(make, tmp_path):
    run = ts.Checkpoint(model=make(), optimizer=Adam(0.1))
    reference.train(run.model, run.optimizer, 2)
    with run.model.use_params(run.optimizer.averages):
        ts.Checkpoint(model=run.model).save(tmp_path / "averages.h5")
        with pytest.raises(ts.ShimError, match="inside use_params"):
            run.save(tmp_path / "run.h5")
    run.save(tmp_path / "run.h5")
