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
SURVIVES_FORK, COMPILES
ONLY (optional)
    The names of the tests to run, where making a model is too slow for all of them.
NOT_APPLICABLE (optional)
    By the name of a test, why it can't apply. docs/frameworks.md explains each.
"""

import importlib
import importlib.util
import os

NAMES = ("torch", "keras", "jax", "paddle", "tf_module", "saved_model", "exported")

CORE = {
    "test_any_layout_gives_the_result_of_a_plain_copy",
    "test_changing_arrays_in_place_leaves_the_gradient_alone",
    "test_twenty_steps_match_thincs_native_layers",
    "test_three_backprops_make_one_step_with_their_sum",
    "test_two_forwards_backprop_in_either_order",
    "test_a_late_backprop_uses_the_weights_of_its_forward",
    "test_averages_are_used_and_saved_and_the_weights_return",
    "test_predict_has_no_dropout_and_changes_no_state",
    "test_statistics_are_updated_once_in_a_pass_as_in_the_forward",
    "test_the_next_step_starts_from_weights_that_the_user_assigned",
    "test_a_copy_is_equal_and_learns_alone",
    "test_bytes_load_into_a_fresh_instance_with_their_statistics",
    "test_save_load_save_gives_the_same_bytes_and_files",
    "test_a_wrong_shape_in_the_last_tensor_changes_nothing",
}


def installed():
    """Of the kits whose models can move between devices."""
    needs = {"keras": ["keras", os.environ.get("KERAS_BACKEND", "tensorflow")], "jax": ["flax"]}
    return [x for x in NAMES[:4] if all(map(importlib.util.find_spec, needs.get(x, [x])))]


def load(name):
    return importlib.import_module(f"{__name__}.{name}_kit")
