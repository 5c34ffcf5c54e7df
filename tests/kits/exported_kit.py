"""The models of the torch kit, exported in training mode, saved and loaded again."""

import io

import torch

from thinc_shims import register

from . import torch_kit as plain

SURVIVES_FORK = True

# Exporting is slow, so only the core of the suite runs.
ONLY = {
    "test_any_layout_gives_the_result_of_a_plain_copy",
    "test_changing_arrays_in_place_leaves_the_gradient_alone",
    "test_zero_rows_give_an_empty_result_and_change_nothing",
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


def exported(module, *example, dynamic=({0: torch.export.Dim.DYNAMIC},)):
    example = example or (torch.ones(5, 4),)
    stream = io.BytesIO()
    torch.export.save(torch.export.export(module, example, dynamic_shapes=dynamic), stream)
    stream.seek(0)
    return torch.export.load(stream)


class Custom(plain.Custom):
    def forward(self, X):
        return super().forward(X)


def custom(function, **weights):
    return exported(Custom(function, **weights))


def weight(program, name):
    return program.state_dict[name].detach().double().numpy()


def assign(program, name, array):
    program.state_dict[name] = torch.nn.Parameter(torch.tensor(array))


def dense(pairs):
    return exported(plain.dense(pairs))


def Unregistered(width=6, rate=0.0, squash=False):
    return exported(plain.Unregistered(width, rate, squash))


Net = register("tests.exported_net.v1")(Unregistered)


def lazy():
    return None


def statistics(program):
    return program.state_dict["norm.running_mean"].numpy().copy()
