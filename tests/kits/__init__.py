"""What the conformance suite needs from each framework, written without the package's help.

A kit is a module with:

custom(function, dtype="float32", **weights)
    A model that returns `function(F, w, *args, **kwargs)`. `F` is the kit, with the operations
    of `tests.reference`, and `w` has the weights as attributes. A weight is given as an array,
    or as `variable(other, name)` to tie it. `weight`, `assign` and `freeze` reach it by name.
dense(layers)
    The framework's own dense layers with ReLU between them, from pairs of Thinc's `W` and `b`.
Net(width=6, rate=0.0, squash=False), Unregistered(...)
    Dense from 4 to `width`, BatchNorm, dropout, tanh if `squash`, then dense to 3. `statistics`
    gives the BatchNorm's running mean, and `hold_statistics` stops it as a user would.
lazy()
    A Net that has no weights until it is called, or None where the framework has no such thing.
embedding(table)
    The framework's own embedding layer, with sparse gradients where it has them.
Recurrent(width=3)
    Called as `model(padded, mask)` on 4 features: a bidirectional RNN or attention that honours
    the mask, and gives `width` features for each position.
SURVIVES_FORK
    Whether a model runs in a process that was forked after the framework ran.
COMPILES
    Whether each new shape of input costs a compilation.
MARKERS (optional)
    Only tests with one of these markers run, where making a model is too slow for all of them.
REST_IS_SLOW (optional)
    Whether the conformance tests without those markers run too, in the slow suite.
LACKS (optional)
    Why the framework lacks a capability, by the name that `@pytest.mark.needs` gives it. Such
    tests are skipped, and CONTRIBUTING.md explains each.
"""

import importlib
import importlib.util
import os

NAMES = ("torch", "keras", "jax", "paddle", "tf_module", "saved_model", "exported", "toy")
NAMES += ("equinox", "haiku")
IMMOVABLE = ("tf_module", "saved_model", "exported", "toy")


def installed():
    """List the installed kits whose models can move between devices."""
    needs = {"keras": ["keras", os.environ.get("KERAS_BACKEND", "tensorflow")], "jax": ["flax"]}
    movable = [name for name in NAMES if name not in IMMOVABLE]
    return [x for x in movable if all(map(importlib.util.find_spec, needs.get(x, [x])))]


def load(name):
    return importlib.import_module(f"{__name__}.{name}_kit")
