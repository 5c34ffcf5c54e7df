"""The models of the tf.Module kit, saved and loaded again. They take batches of 4 features."""

import tempfile

import tensorflow as tf

from thinc_shims import register

from . import tf_module_kit as plain

SURVIVES_FORK = False

# Saving is slow, so only the core of the suite runs.
ONLY = {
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

weight, assign, statistics = plain.weight, plain.assign, plain.statistics


def reloaded(module, **options):
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder, **options)
        return tf.saved_model.load(folder)


def traced(module, *modes):
    module.__call__ = tf.function(module.__call__, autograph=False)
    for mode in modes or [{}]:
        module.__call__.get_concrete_function(tf.TensorSpec((None, 4)), **mode)
    return reloaded(module)


def custom(function, **weights):
    return traced(plain.custom(function, **weights))


def dense(pairs):
    return traced(plain.dense(pairs))


def Unregistered(width=6, rate=0.0, squash=False):
    return traced(plain.Unregistered(width, rate, squash), {"training": False}, {"training": True})


Net = register("tests.saved_model_net.v1")(Unregistered)


def lazy():
    return None
