"""A warm step replays a plan, which must notice every change to the model."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from thinc.api import Adam, set_dropout_rate

from tests.reference import close, random
from thinc_shims import fix_random_seed

from .device import parameters, wrap
from .models import X

WIDTH = 3
ALL_DROPPED = 1 - 1e-7  # Like zero, this rate leaves nothing to chance.


def new_net(kit, seed):
    fix_random_seed(seed)
    net = kit.Net(WIDTH)
    wrap(net).initialize(X)
    return net


def put(layer, name, value):
    if hasattr(layer, "_tracker"):  # Keras locks a built layer, and keeps what is replaced in it.
        layer._tracker.unlock()
        layer._tracker.untrack(getattr(layer, name))
    setattr(layer, name, value)


class Run:
    """A model that is wrapped once, under the fused step."""

    def __init__(self, kit):
        self.kit, self.net, self.rate, self.steps = kit, new_net(kit, 0), 0.0, 0
        self.options = {} if "dropout rate" in getattr(kit, "LACKS", {}) else {"dropout": 0.0}
        self.model = wrap(self.net, **self.options)
        # With the usual eps, Adam would blow up the rounding errors in a gradient of zero.
        self.optimizer = Adam(0.05, L2=0.1, eps=0.01)
        last = {path: x for path, x in parameters(self.model).items() if path.startswith("last.")}
        self.kernel, self.bias = (x[5:] for x in sorted(last, key=lambda x: -last[x].ndim))

    def wrapped(self):
        return set_dropout_rate(self.model, self.rate)

    def step(self, rows, is_late):
        """Train on a batch. A late backprop comes after the step of another one."""
        model, self.steps = self.wrapped(), self.steps + 1
        X, dY = random(rows, 4, seed=self.steps), random(rows, 3, seed=self.steps)
        passes = [model.begin_update(X * factor) for factor in (1, -1)[: 1 + is_late]]
        found = [Y for Y, _ in passes]
        for _, backprop in reversed(passes):
            found.append(backprop(dY))
            model.finish_update(self.optimizer)
        return [*found, model.predict(X), *parameters(model).values()]

    # Changes, which are made to the framework's own model.

    def nothing(self):
        pass

    def replace_a_layer(self):
        put(self.net, "last", new_net(self.kit, self.steps + 1).last)

    def assign_a_weight(self):
        self.kit.assign(self.net.last, self.kernel, random(WIDTH, 3, seed=self.steps))

    def tie_two_weights(self):
        put(self.net.first, self.bias, self.kit.variable(self.net.last, self.bias))

    def freeze_a_weight(self):
        if "freezing" not in getattr(self.kit, "LACKS", {}):
            self.kit.freeze(self.net.last, self.kernel)

    def stop_the_statistics(self):
        if self.options:  # A plain attribute of a tf.Module is read only when it is traced.
            self.kit.hold_statistics(self.net)

    def switch_dropout(self):
        self.rate = 0.0 if self.rate else ALL_DROPPED


class FreshRun(Run):
    """A model that is wrapped anew for each step, which Thinc's own Adam makes tensor by tensor."""

    def __init__(self, kit):
        super().__init__(kit)
        adam = self.optimizer
        self.optimizer = lambda key, weights, gradient: adam((0, key[1]), weights, gradient)

    def wrapped(self):
        self.model = wrap(self.net, **self.options)
        return super().wrapped()


CHANGES = [
    "nothing",
    "replace_a_layer",
    "assign_a_weight",
    "tie_two_weights",
    "freeze_a_weight",
    "stop_the_statistics",
    "switch_dropout",
]
STEPS = st.tuples(st.sampled_from(CHANGES), st.sampled_from([5, 5, 7]), st.booleans())


@pytest.mark.costly
@pytest.mark.needs("assigning attributes")
def test_steps_among_changes_agree_with_a_model_that_is_wrapped_afresh_for_each(kit):
    @settings(max_examples=3 if kit.COMPILES else 40)
    @example([(change, 5, False) for change in (*CHANGES, "switch_dropout")])
    @given(st.lists(STEPS, min_size=3, max_size=6))
    def check(steps):
        warm, fresh = Run(kit), FreshRun(kit)
        for change, rows, is_late in [("nothing", 5, False), *steps]:
            for run in (warm, fresh):
                getattr(run, change)()
            found, expected = warm.step(rows, is_late), fresh.step(rows, is_late)
            for ours, theirs in zip(found, expected, strict=True):
                close(ours, theirs, 1e-3)

    check()
