import copy
import pickle

import pytest
from thinc.api import Adam, clone

from tests.reference import close, in_new_process, random, same, train
from thinc_shims import ShimError

from .device import gradients, parameters, there_and_back, wrap
from .models import DY, X, square
from .test_training import SHARING, tied_pair

COPIERS = {
    "copy": lambda model: model.copy(),
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
}


@pytest.mark.parametrize("how", COPIERS)
@pytest.mark.core
def test_a_copy_is_equal_and_learns_alone(kit, how):
    optimizer = Adam(0.1)
    model = train(wrap(kit.Unregistered(width=5, squash=True)), optimizer)
    model.begin_update(X)[1](DY)
    before, pending = model.to_bytes(), gradients(model)
    copied = COPIERS[how](model)
    assert copied.shims[0].to_bytes() == model.shims[0].to_bytes()
    assert same(gradients(copied), pending)
    close(copied.predict(X), model.predict(X), 1e-6)
    train(copied, optimizer, 2)
    assert model.to_bytes() == before and same(gradients(model), pending)
    assert not same(parameters(copied), parameters(model))
    assert sorted(optimizer.nr_update.values()) == [1] * 6 + [2] * 6


@pytest.mark.parametrize("how", COPIERS)
@pytest.mark.parametrize("sharing", SHARING)
@pytest.mark.costly
def test_a_copy_keeps_the_sharing_inside_its_tree(kit, how, sharing):
    model = tied_pair(kit, sharing)
    copied = train(COPIERS[how](model), Adam(0.1), 2)
    assert not same(parameters(copied), parameters(model))
    assert len(parameters(copied)) == 1
    close(copied.predict(X), train(model, Adam(0.1), 2).predict(X), 1e-6)


@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
def test_a_model_copied_with_its_optimizer_goes_on_alike(kit, how):
    optimizer = Adam(0.1)
    model = train(wrap(kit.Net()), optimizer, 3)
    copied, copied_optimizer = COPIERS[how]((model, optimizer))
    snapshot = COPIERS[how](optimizer)
    assert same(parameters(train(copied, copied_optimizer)), parameters(train(model, snapshot)))


def test_clones_have_their_own_weights(kit):
    model = train(clone(wrap(kit.custom(square, W=random(4, 4))), 3), Adam(0.1), 3)
    first, second, third = parameters(model).values()
    assert (first != second).any() and (second != third).any()


def test_clones_have_their_own_dropout(kit):
    model = wrap(kit.Net(rate=0.5)).initialize(X)
    assert (model.copy().begin_update(X)[0] != model.begin_update(X)[0]).any()


def test_training_goes_on_through_a_move(kit):
    optimizer = Adam(0.1)
    model = train(wrap(kit.Net()), optimizer, 2)
    model.begin_update(X)[1](DY)
    twin, twin_optimizer = copy.deepcopy((model, optimizer))
    there_and_back(model)
    with pytest.raises(ShimError, match="GPU"):
        model.shims[0].to_device("gpu", 99)
    with pytest.raises(ShimError, match="'tpu'"):
        model.shims[0].to_device("tpu", 0)
    assert train(model, optimizer).to_bytes() == train(twin, twin_optimizer).to_bytes()


@pytest.mark.costly
@pytest.mark.processes
def test_a_new_process_loads_unpickles_predicts_without_numba_and_forks(kit, tmp_path):
    optimizer = Adam(0.1)
    model = train(wrap(kit.Net(width=5, squash=True)), optimizer, 3)
    model.to_disk(tmp_path / "model")
    parts = [pickle.dumps(model), pickle.dumps(optimizer), model.predict(X)]
    # In training mode, where BatchNorm cancels a bias that Adam moves by rounding noise alone.
    parts.append(train(model, optimizer).begin_update(X)[0])
    (tmp_path / "parts").write_bytes(pickle.dumps(parts))
    code = """
        import atexit, gc, importlib, multiprocessing, pathlib, pickle, sys
        atexit.unregister(gc.freeze)  # This process must also survive its last collection.
        from tests.conformance.models import X
        from tests.reference import close, train
        from tests.conformance.device import ON_GPU, wrap
        from thinc_shims import ShimError

        kit, folder = importlib.import_module(sys.argv[1]), pathlib.Path(sys.argv[2])
        pickled, optimizer, expected, after_a_step = pickle.loads((folder / "parts").read_bytes())
        loaded, unpickled = wrap(None).from_disk(folder / "model"), pickle.loads(pickled)
        close(loaded.predict(X), expected, 1e-6)
        close(unpickled.predict(X), expected, 1e-6)
        assert "numba" not in sys.modules
        close(train(unpickled, pickle.loads(optimizer)).begin_update(X)[0], after_a_step)

        def child(_):
            try:
                return loaded.predict(X.repeat(2000, 0))[::2000]
            except ShimError as error:
                return str(error)

        sys.modules["torch"].set_num_threads(2)
        child(None)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            result = pool.apply_async(child, [None]).get(30)
        if kit.SURVIVES_FORK and not ON_GPU:
            close(result, expected)
        else:
            assert "spawn" in result
    """
    in_new_process(code, kit.__name__, tmp_path)


def test_a_subclass_with_its_own_copy_keeps_the_sharing(kit):
    model = tied_pair(kit, next(iter(SHARING)))
    for layer in model.layers:
        (shim,) = layer.shims

        class Subclass(type(shim)):
            def copy(self):
                return super().copy()

        shim.__class__ = Subclass
    assert len(parameters(model.copy())) == 1
