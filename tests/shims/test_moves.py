"""Moves as far as a CPU can show them: a second host device stands where a GPU would be."""

import os

import pytest

from tests.reference import in_new_process

CODE = """
    import jax, tensorflow as tf
    from thinc.api import Adam
    from tests.reference import close, random, train

    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

    from tests.kits import jax_kit, keras_kit
    from thinc_shims import wrap
    from thinc_shims.frameworks.jax import tensors
    from thinc_shims.frameworks.tensorflow import runner

    tensors.device = lambda gpu_id: jax.devices("cpu")[gpu_id is not None]
    runner.device_name = lambda gpu_id: f"CPU:{int(gpu_id is not None)}"
    places = {
        jax_kit: lambda net: {x.device.id for x in (net.first.kernel[...], net.norm.mean[...])},
        keras_kit: lambda net: {int(x.value.device[-1]) for x in net.variables},
    }
    X = random(8, 4)
    for kit, place in places.items():
        model, optimizer, twin_optimizer = wrap(kit.Net()).initialize(X), Adam(0.1), Adam(0.1)
        twin = model.copy()
        for device, number in [("gpu", 1), ("cpu", 0), ("gpu", 1)]:
            for each in (model, twin):
                each.begin_update(X)[1](random(8, 3))
            model.shims[0].to_device(device, 0)
            train(model, optimizer, 2)
            train(twin, twin_optimizer, 2)
            assert place(model.shims[0].module) == {number}, (kit, device)
            close(model.predict(X), twin.predict(X), 1e-6)

    class Spread(tf.Module):
        def __init__(self, devices):
            self.weights = []
            for device in devices:
                with tf.device(device):
                    self.weights.append(tf.Variable(random(4, 4)))

        def __call__(self, X):
            return X @ self.weights[0] @ self.weights[1]

    spread, plain = (train(wrap(Spread(["CPU:0", x])), Adam(0.1), 2) for x in ("CPU:1", "CPU:0"))
    close(spread.predict(X), plain.predict(X), 1e-6)
"""


@pytest.mark.processes
def test_training_goes_on_through_moves_between_host_devices():
    flags = "--xla_force_host_platform_device_count=2"
    in_new_process(CODE, env={**os.environ, "XLA_FLAGS": flags})
