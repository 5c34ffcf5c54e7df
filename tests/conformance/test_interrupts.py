"""Ctrl-C on any line leaves a run wholly as before an operation, or wholly as after it.

Two equal runs do the same operations, and only one of them is interrupted.
"""

import copy
import gc
import pickle

import numpy
import pytest
import thinc.api
from thinc.api import Linear, chain

import thinc_shims
from tests.interrupting import PACKAGE, first_runs, interrupt, lines_of
from tests.reference import train
from thinc_shims import Checkpoint, CheckpointManager, fix_random_seed, signature
from thinc_shims.tree import named_weights

from .device import gradients, on, parameters, wrap
from .models import DY, X


class Run:
    """A wrapped model, a tree around it, an optimizer, and an earlier state of them on disk."""

    def __init__(self, module, folder):
        fix_random_seed(0)
        self.model, self.folder, self.pending = wrap(module), folder, None
        self.tree = chain(self.model, Linear(3, 3).initialize())
        self.optimizer = thinc_shims.Adam(0.01, use_averages=True)
        self.stock = thinc.api.Adam(0.01, use_averages=True)
        self.checkpoint = Checkpoint(model=self.tree, optimizer=self.optimizer)
        folder.mkdir()
        self.manager = CheckpointManager(self.checkpoint, folder / "run", keep=1)
        self.train()
        self.data = self.model.to_bytes()
        self.model.shims[0].to_disk(folder / "shim")
        self.checkpoint.save(folder / "checkpoint")

    def train(self):
        train(self.tree, self.optimizer, X=X)

    def forward(self):
        self.pending = self.model.begin_update(X)[1]

    def backward(self):
        self.pending(DY)

    def gradients(self):
        self.forward()
        self.backward()

    def use_averages(self):
        with self.model.use_params(self.optimizer.averages):
            pass

    def scale_rates(self, factor):
        thinc_shims.param_group(self.tree, "*", lr_scale=factor)

    def thawed_gradients(self):
        thinc_shims.unfreeze(self.tree).begin_update(X)[1](DY)

    def save_step(self):
        self.manager.save(self.optimizer.nr_update[self.tree.layers[1].id, "W"])

    def state(self):
        backend = self.model.shims[0].backend
        layers = backend.layers() if hasattr(backend, "layers") else ()
        tables = [
            getattr(optimizer, name)
            for optimizer in (self.optimizer, self.stock)
            for name in ("mom1", "mom2", "averages", "nr_update")
        ]
        arrays = [
            *(backend.read(handle) for _, handle, kind in backend.variables() if kind != "rng"),
            *parameters(self.tree).values(),
            *gradients(self.tree).values(),
        ]
        return (
            [getattr(layer, "training", None) for layer in layers],
            [(x.kind, x.param_group) for x in named_weights(self.tree, ("trainable", "frozen"))],
            [array.tobytes() for array in arrays],
            [
                sorted(numpy.array(on(numpy, x)).tobytes() for x in table.values())
                for table in tables
            ],
        )


# What comes first, and the operation.
OPERATIONS = {
    "predict": (None, lambda run: run.model.predict(X)),
    "begin_update": (None, Run.forward),
    "backprop": (Run.forward, Run.backward),
    "finish_update": (Run.gradients, lambda run: run.model.finish_update(run.optimizer)),
    "finish_update_stock": (Run.gradients, lambda run: run.model.finish_update(run.stock)),
    "use_params": (Run.train, Run.use_averages),
    "initialize": (None, lambda run: run.model.initialize(X)),
    "to_cpu": (None, lambda run: run.model.to_cpu()),
    "parameters": (Run.gradients, lambda run: (parameters(run.tree), gradients(run.tree))),
    "copy": (None, lambda run: run.model.copy()),
    "deepcopy": (None, lambda run: copy.deepcopy(run.model)),
    "pickle": (None, lambda run: pickle.dumps(run.model)),
    "to_bytes": (None, lambda run: run.model.to_bytes()),
    "to_disk": (None, lambda run: run.model.shims[0].to_disk(run.folder / "shim")),
    "from_bytes": (Run.train, lambda run: run.model.from_bytes(run.data)),
    "from_disk": (Run.train, lambda run: run.model.shims[0].from_disk(run.folder / "shim")),
    "save": (None, lambda run: run.checkpoint.save(run.folder / "checkpoint")),
    "restore": (Run.train, lambda run: run.checkpoint.restore(run.folder / "checkpoint")),
    "manager_save": (Run.train, Run.save_step),
    "clip_grad_norm": (Run.gradients, lambda run: thinc_shims.clip_grad_norm(run.tree, 0.1)),
    "param_group": (lambda run: run.scale_rates(1), lambda run: run.scale_rates(2)),
    "freeze": (Run.thawed_gradients, lambda run: thinc_shims.freeze(run.tree, ["0/*st.*", "1/W"])),
    "signature": (None, lambda run: signature(run.model, X)),
}


def check(kit, folder, names, choose):
    module = kit.Net()
    if hasattr(module, "eval"):
        module.eval()  # A training pass must switch it on, and then off again.
    modules = [wrap(module).initialize(X).copy().shims[0].module, module]
    run, twin = (Run(each, folder / str(index)) for index, each in enumerate(modules))
    for name in names:
        prepare, operate = OPERATIONS[name]

        def both(action):
            return action and [action(each) for each in (run, twin)]

        both(prepare), both(operate), both(prepare)  # The first call compiles.
        lines = lines_of(lambda operate=operate: operate(run))
        operate(twin)
        for position in choose(lines):
            both(prepare)
            before = run.state()
            line = interrupt(lambda operate=operate: operate(run), position)
            if name == "use_params" and line and not line[0].startswith(str(PACKAGE)):
                gc.collect()  # Thinc's exit stack has dropped our context without leaving it.
            if (found := run.state()) != before:
                operate(twin)
            assert found == twin.state(), f"{name} is half done after Ctrl-C at {line}"
        both(Run.train)
        assert run.state() == twin.state(), name
        for each in (run, twin):  # What is on disk is whole.
            each.model.shims[0].from_disk(each.folder / "shim")
            each.checkpoint.restore(each.folder / "checkpoint")


def sample(count):
    generator = numpy.random.default_rng(0)

    def choose(lines):
        ours = first_runs(lines)
        anywhere = generator.integers(len(lines), size=count)
        return [*generator.choice(ours, min(count, len(ours)), replace=False), *anywhere]

    return choose


@pytest.mark.costly
def test_ctrl_c_at_some_lines_of_each_operation(kit, tmp_path):
    check(kit, tmp_path, OPERATIONS, sample(2))


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATIONS)
def test_ctrl_c_at_one_line_after_another(kit, tmp_path, name):
    # The core's lines are the same for every framework, so two kits go through them.
    is_whole = kit.__name__.endswith(("torch_kit", "jax_kit"))
    folder = PACKAGE if is_whole else PACKAGE / "frameworks"
    check(kit, tmp_path, [name], lambda lines: [*first_runs(lines, folder), *sample(10)(lines)])
