"""What `frozen=False` leaves out, what it must keep, and the warnings about settings."""

import copy
import pickle
import tracemalloc

import numpy
import pytest
import torch
from thinc.api import Adam, Linear, chain
from torch import nn

import thinc_shims as ts
from tests import kits
from tests.checkpoint.runs import left_out, restore_quietly
from tests.frameworks.torch import test_loading as own_code
from tests.reference import random, same, train
from thinc_shims.cli import main
from thinc_shims.shims.base_weights import digest_of
from thinc_shims.storage import container

X = random(8, 4)
BASE = {"model/0/weight", "model/0/bias", "model/1/W", "model/1/b"}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "run.h5"


def make(seed=0, **options):
    ts.fix_random_seed(seed)
    model = chain(ts.wrap(nn.Linear(4, 4), **options), Linear(4, 4), Linear(3, 4)).initialize(X)
    model.layers[1].set_param("b", random(4, seed=seed))
    return model


def tuned(seed=0):
    return ts.freeze(make(seed), ["0/*", "1/*"])


def saved(model, file):
    ts.Checkpoint(model=model).save(file, frozen=False)
    return left_out(file)


def restore(model, file, **options):
    ts.Checkpoint(model=model).restore(file, **options)
    return model


def test_a_digest_depends_on_type_shape_and_bits_alone(monkeypatch):
    array = random(6, 4)
    expected = digest_of(array)
    others = [array.reshape(4, 6), array.view("int32"), array[:0], array[:, :0], array[0, 0, ...]]
    assert len({expected, *map(digest_of, others)}) == 6
    monkeypatch.setattr("thinc_shims.shims.base_weights._CHUNK", 20)
    assert digest_of(array) == digest_of(numpy.asfortranarray(array)) == expected


def test_the_default_saves_everything_as_version_1(file):
    ts.Checkpoint(model=(model := tuned())).save(file)
    with container.load(file, "checkpoint") as opened:
        assert list(opened.meta) == ["version", "objects", "links"] and opened.meta["version"] == 1
    assert same(ts.parameters(restore(tuned(1), file)), ts.parameters(model))
    with pytest.raises(ts.ShimError, match="frozen must be True or False"):
        ts.Checkpoint().save(file, frozen="0/*")


@pytest.mark.parametrize("strict", [True, False])
def test_only_a_restore_that_gives_another_value_is_a_change(strict, file):
    ts.Checkpoint(model=tuned()).save(file)
    equal, other = (restore(tuned(seed), file, strict=strict) for seed in (0, 1))
    assert saved(equal, file) == BASE
    assert saved(tuned(1).from_bytes(equal.to_bytes()), file) == BASE
    for model in (other, other.copy(), copy.deepcopy(other), pickle.loads(pickle.dumps(other))):
        assert not saved(model, file)
    # The file tells a model that already has these values that they aren't the base.
    assert not saved(restore(equal, file, strict=strict), file)


def test_a_restore_does_not_hide_a_native_step(file):
    model = train(make(), Adam())
    ts.Checkpoint(model=tuned(1).from_bytes(model.to_bytes())).save(file)
    assert not saved(ts.freeze(restore(model, file, strict=False)), file)


def test_a_native_base_is_checked_and_must_be_built(file):
    saved(tuned(), file)
    other = tuned()
    other.layers[1].get_param("b")[0] += 1
    with pytest.raises(ts.LoadError, match=r"'model/1/b'.*another value"):
        restore(other, file, strict=False)
    with pytest.raises(ts.LoadError, match=r"'model/1/W'.*no value here"):
        restore(chain(other.layers[0], Linear(4), Linear(3)), file)


def test_the_base_need_not_be_frozen_or_wanted_in_the_target(file):
    saved(model := train(tuned(), Adam()), file)
    with pytest.warns(UserWarning, match="was frozen when it was saved") as caught:
        assert same(ts.parameters(restore(make(), file)), ts.parameters(model))
    assert len(caught) == 2
    head = chain(ts.wrap(nn.Tanh()), ts.wrap(nn.Tanh()), Linear(3, 4))
    assert set(ts.Checkpoint(model=head).restore(file, strict=False).unused) == BASE


def test_buffers_are_saved_and_the_frameworks_freezing_and_stop_gradient_count(file):
    def build():
        ts.fix_random_seed(0)
        first, second = nn.BatchNorm1d(4).requires_grad_(False), nn.Linear(4, 4).bfloat16()
        return chain(ts.wrap(first), ts.wrap(second, stop_gradient=True), Linear(3)).initialize(X)

    model = train(build(), Adam(), 2)
    assert saved(model, file) == {f"model/{i}/{x}" for i in "01" for x in ("weight", "bias")}
    assert (restore(build(), file).predict(X) == model.predict(X)).all()


def test_a_weight_that_another_layer_trains_is_saved(file):
    module, first, second = nn.Linear(4, 4), Linear(4, 4).initialize(), Linear(4, 4).initialize()
    second.set_param("W", first.get_param("W"))
    model = chain(ts.wrap(module, stop_gradient=True), ts.freeze(first))
    ts.Checkpoint(model=model, more=[ts.wrap(module), second]).save(file, frozen=False)
    assert left_out(file) == {"model/1/b"}


def test_tied_weights_are_left_out_and_each_is_checked(file):
    def build(is_tied):
        torch.manual_seed(0)
        module = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
        module[1].weight = module[0].weight if is_tied else module[1].weight
        return ts.freeze(chain(ts.wrap(module), ts.wrap(module[0])))

    assert saved(build(True), file) == {"model/0/0.weight", "model/1/weight"}
    restore(build(True), file)
    with pytest.raises(ts.LoadError, match=r"'model/0/1\.weight'"):
        restore(build(False), file)


def test_a_host_changes_what_it_steps(file):
    hosted = ts.as_torch(model := tuned())
    assert saved(model, file) == BASE
    named = dict(hosted.named_parameters())
    with torch.no_grad():  # As an optimizer would, after the host's own unfreezing.
        named["0/bias"] += 1
        named["1/b"] += 1
    assert saved(model, file) == {"model/0/weight", "model/1/W"}
    assert saved(ts.freeze(hosted.release()).copy(), file) == {"model/0/weight", "model/1/W"}


def test_an_empty_slot_is_refused_where_its_base_would_be_random(file):
    model = ts.wrap(kits.load("torch").Net()).initialize(X)
    saved(ts.freeze(model), file)
    ts.fix_random_seed(1)
    empty = ts.wrap(None)
    with pytest.raises(ts.LoadError, match=r"'model/first\.weight'.*left out of the file"):
        restore(empty, file, strict=False)
    assert empty.shims[0].module is None


@ts.register("tests.pretrained.v1")
def pretrained():
    module = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 3))
    module[0].weight.data = torch.tensor(random(4, 4))
    return module


def test_an_empty_slot_whose_recipe_loads_the_base_is_filled(file):
    model = train(ts.freeze(ts.wrap(pretrained()), "0.*"), Adam())
    assert saved(model, file) == {"model/0.weight"}
    filled = restore(ts.wrap(None), file)
    assert same(ts.parameters(filled), ts.parameters(model))
    assert saved(filled, file) == {"model/0.weight"}


def test_a_lazy_model_needs_only_its_base_to_be_built(file):
    def lazy():
        torch.manual_seed(0)
        return ts.wrap(nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.LazyLinear(3)))

    saved(model := train(lazy().initialize(X), Adam()), file)
    assert same(ts.parameters(restore(lazy(), file)), ts.parameters(model))
    saved(ts.freeze(lazy().initialize(X)), file)
    with pytest.raises(ts.LoadError, match=r"'model/1\.weight'.*no value here"):
        restore(lazy(), file, strict=False)


def test_a_deferred_restore_needs_the_base_and_warns_of_settings(file):
    lazy = kits.load("tf_module").lazy
    model = ts.wrap(lazy()).initialize(X)
    model.shims[0].input_spec = None
    saved(model, file)
    waiting = restore(ts.wrap(lazy(), lr_scale=2), file)
    with pytest.warns(UserWarning, match="here has lr_scale=2"):
        waiting.predict(X)
    saved(ts.freeze(model), file)
    with pytest.raises(ts.LoadError, match="no value here"):
        restore(ts.wrap(lazy()), file)


@pytest.mark.parametrize("make_module", [own_code.Packed, own_code.overriding])
def test_a_models_own_loading_code_runs_on_the_base(make_module, file):
    def build(gain, seed=0):
        torch.manual_seed(seed)
        return ts.freeze(ts.wrap(make_module(gain)), "weight")

    model = train(build(3.0), Adam())
    assert saved(model, file) == {"model/weight"}
    resumed = restore(build(1.0), file)
    assert (resumed.predict(X) == model.predict(X)).all()
    assert saved(resumed, file) == {"model/weight"}
    with pytest.raises(ts.LoadError, match="'model/weight'"):
        restore(build(1.0, seed=1), file)


class Merging(nn.Linear):
    """As in loralib, it adds its adapter to its weight for evaluation."""

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -0.3 if mode else 0.3
        return super().train(mode)


class Whole(nn.Sequential):
    def train(self, mode=True):
        return super().train(mode)


def test_weights_that_code_may_change_are_saved(file):
    assert not saved(ts.freeze(own_code.with_gain(3)), file)
    deep = nn.Sequential(nn.Sequential(nn.Linear(4, 4, bias=False)))
    assert saved(ts.freeze(ts.wrap(Whole(deep, Merging(4, 3)))), file) == {"model/0.0.0.weight"}


@pytest.mark.parametrize("background", [False, True])
def test_the_base_is_neither_copied_nor_written(background, tmp_path, capsys):
    model = ts.freeze(chain(ts.wrap(nn.Linear(1000, 1000)), Linear(1000, 1000).initialize()))
    run = ts.Checkpoint(model=model)
    with ts.CheckpointManager(run, tmp_path, background=background, frozen=False) as manager:
        manager.save()
        tracemalloc.start()
        try:
            manager.save()
            manager.restore()
            assert tracemalloc.get_traced_memory()[1] < 2e6
        finally:
            tracemalloc.stop()
    assert manager.latest.stat().st_size < 1e5
    assert main(["inspect", str(manager.latest)]) == 0
    text = capsys.readouterr().out
    assert "frozen weights left out: 4, 8.0 MB" in text and "model/1/W" in text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: ts.freeze(make(), "1/b"), r"'model/1/b' was (frozen|trainable) when"),
        (lambda: ts.param_group(make(), "1/W", L2=0), r"'model/1/W' had L2=(0.0|None) when"),
        (lambda: ts.param_group(make(), "0/w*", sparse=True), r"'model/0/weight' had sparse="),
        (lambda: make(lr_scale=0.1), r"'model/0/weight' had lr_scale=(0.1|1.0) when"),
        (lambda: make(stop_gradient=True), r"'model/0' was saved with stop_gradient="),
    ],
)
def test_a_setting_that_differs_gets_a_warning_and_stays(change, message, file):
    for source, target in ((change, make), (make, change)):
        ts.Checkpoint(model=source()).save(file)
        restore_quietly(ts.Checkpoint(model=source()), file)
        with pytest.warns(UserWarning, match=message):
            model = restore(target(), file)
        expected = train(target(), Adam(0.1, L2=0.1))
        assert same(ts.parameters(train(model, Adam(0.1, L2=0.1))), ts.parameters(expected))


def sparse_run():
    table = kits.load("torch").embedding(random(50, 4)).bfloat16()
    run = ts.Checkpoint(model=ts.param_group(ts.wrap(table), "*", sparse=True), optimizer=Adam())
    for ids in ([1, 2], [3, 3, 4]):
        run.model.finish_update(run.optimizer)
        run.model.begin_update(numpy.array(ids))[1](random(len(ids), 4))
    return run


def test_a_sparse_gradient_stays_sparse_and_its_rows_are_checked(file):
    (run := sparse_run()).save(file)
    with container.load(file, "checkpoint") as opened:
        meta, tensors = opened.meta, {name: opened.read(name) for name in opened.tensors}
    assert tensors["model/weight#gradient#values"].shape == (3, 4)
    run.restore(file)
    for model in (run.model, run.model.copy()):
        assert model.shims[0].module.weight.grad.is_sparse
        assert same(ts.gradients(model), ts.gradients(sparse_run().model))
    tensors["model/weight#gradient#rows"][0] = 50
    container.dump(file, "checkpoint", meta, tensors)
    with pytest.raises(ts.LoadError, match="no rows of a table"):
        run.restore(file)
