"""The models of the tf.Module kit, saved and loaded again. They take batches of 4 features."""

import tempfile

import tensorflow as tf

from thinc_shims import register

from . import tf_module_kit as plain

SURVIVES_FORK = False
COMPILES = True

# Saving is slow, so only the core of the suite runs.
MARKERS = ("core",)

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
