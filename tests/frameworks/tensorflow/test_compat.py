"""A private name of TensorFlow that is gone costs speed or one feature, and never the backend."""

import keras
import numpy
import pytest
import tensorflow as tf
from thinc.api import SGD, noop

from tests.frameworks.without_private import check_ordinary_model, raises, warns
from tests.kits import keras_kit, saved_model_kit
from tests.kits import tf_module_kit as kit
from tests.private_api import declared, removed
from tests.pylayer.ops import Reverse
from tests.reference import close, in_new_process, layer_weights, native, random, train
from thinc_shims import (
    Checkpoint,
    ExportArchive,
    ShimError,
    as_keras,
    fix_random_seed,
    signature,
    wrap,
)
from thinc_shims.frameworks.tensorflow import _compat, executing

X, PAIRS = random(5, 4), layer_weights(4, 3)
EXPECTED = native(PAIRS).predict(X)


def training(_):
    check_ordinary_model(kit)


def reading(_):
    backend = wrap(kit.dense(PAIRS)).shims[0].backend
    found = backend.read_all([handle for _, handle, _ in backend.variables()])
    close(sorted(x.sum() for x in found), sorted(x.sum() for x in PAIRS[0]))


def loaded_model(_):
    close(wrap(saved_model_kit.dense(PAIRS)).predict(X), EXPECTED)


def version_1_model(folder):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, (None, 4))
        y = 2 * x
        v1.saved_model.simple_save(session, str(folder), {"x": x}, {"y": y})
    close(wrap(tf.saved_model.load(str(folder)).prune(x.name, y.name)).predict(X), 2 * X)


def copying(_):
    module = kit.custom(lambda _, own, X: own.double(X))
    module.double = tf.function(lambda X: 2 * X, autograph=False)
    module.table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, -1)
    close(wrap(module).copy().predict(X), 2 * X)


def copying_loaded(_):
    close(wrap(saved_model_kit.dense(PAIRS)).copy().predict(X), EXPECTED)


class Dropout(tf.Module):
    def __call__(self, X, training):
        return tf.nn.dropout(X, 0.5) if training else X


def dropout(_):
    model = wrap(Dropout())
    Y, backprop = model.begin_update(X)
    close(backprop(X), Y)
    assert 0 < (Y == 0).mean() < 1 and (model.begin_update(X)[0] != Y).any()
    return model


def checkpoint(folder):
    model = wrap(kit.dense(PAIRS))
    Checkpoint(model=model).save(folder / "saved")
    Checkpoint(model=train(model, SGD(0.1))).restore(folder / "saved")
    signature(model, X)
    close(model.predict(X), EXPECTED)


def checkpoint_of_dropout(folder):
    Checkpoint(model=dropout(folder)).save(folder / "saved")


def eager_host(_):
    close(as_keras(native(PAIRS))(X).numpy(), EXPECTED)


def training_host(_):
    close(as_keras(native(PAIRS))(X, training=True).numpy(), EXPECTED)


def traced_host(_):
    close(tf.function(as_keras(noop()), autograph=False)(X).numpy(), X)


def pylayer(_):
    @tf.function
    def gradient(x):
        return tf.gradients(Reverse.apply(x, 2.0), x)[0]

    close(gradient(X).numpy(), numpy.full_like(X, -2))
    with pytest.raises(ShimError, match="dense tensors"):
        Reverse.apply(tf.ragged.constant([[1.0], []]))


FEATURES = {
    "_CONTEXT": warns(checkpoint),
    "_EXECUTE": warns(training),
    "_CALL_OPTIONS": warns(training),
    "_AS_ATTRIBUTES": warns(training),
    "_READ_VARIABLES": warns(reading),
    "NUMPY_VIEW": warns(training),
    "_TRACKABLE": warns(loaded_model),
    "_RESTORED": warns(loaded_model),
    "_TRACES": raises(loaded_model),
    "_KEYWORDS": raises(version_1_model),
    "_TRACK": raises(copying),
    "_SAVE": raises(copying_loaded),
    "_PROTO": raises(copying_loaded),
    "_AUTOGRAPH": raises(copying),
    "_JIT_COMPILE": raises(copying),
    "_REDUCE_RETRACING": raises(copying),
    "_DEFAULT_VALUE": raises(copying),
    "_ADD_CALLBACK": warns(checkpoint_of_dropout),
    "_REMOVE_CALLBACK": warns(checkpoint_of_dropout),
    "_UPDATE_INPUT": warns(dropout),
    "_SEED": warns(checkpoint),
    "_OPERATION_SEEDS": warns(checkpoint),
    "_GENERATOR": warns(checkpoint),
    "SHOULD_RECORD": raises(eager_host),
    "RECORD_OPERATION": raises(eager_host),
    "_RECOMPUTE_GRAD": warns(training_host),
    "_IN_XLA": warns(traced_host),
    "_MARK_UNSAVEABLE": warns(traced_host),
    "_COMPOSITE": warns(pylayer),
    "_CONVERT": warns(pylayer),
    "_STATUS": warns(pylayer),
}


@pytest.fixture(autouse=True)
def _no_cached_functions():
    executing.assigner.cache_clear()
    yield
    executing.assigner.cache_clear()


@pytest.mark.filterwarnings("ignore:This version of")
@pytest.mark.parametrize("name", declared(_compat))
def test_a_missing_name_costs_speed_or_one_feature(name, tmp_path):
    private = getattr(_compat, name)
    with removed(private):
        FEATURES[name](private, tmp_path)
        check_ordinary_model(kit)


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_installed_version_lacks_no_name(tmp_path_factory):
    assert FEATURES.keys() == declared(_compat).keys()
    for feature in {check.feature for check in FEATURES.values()}:
        fix_random_seed(0)
        feature(tmp_path_factory.mktemp("feature"))


@pytest.mark.processes
def test_the_backend_runs_when_the_names_are_really_deleted():
    in_new_process("""
        import sys
        import keras, pytest, tensorflow as tf
        from tensorflow.python.framework import op_callbacks

        del op_callbacks.add_op_callback, op_callbacks.remove_op_callback
        del tf.__internal__.CompositeTensor, tf.__internal__.autograph
        del tf.__internal__.tracking.AutoTrackable
        # TensorFlow's own code keeps the modules that it has imported.
        saving = ("saved_model.save", "saved_model.function_deserialization")
        for name in ("eager.execute", "eager.record", *saving):
            sys.modules[f"tensorflow.python.{name}"] = None

        from tests.frameworks.without_private import check_ordinary_model
        from tests.kits import keras_kit, saved_model_kit, tf_module_kit
        from thinc_shims.frameworks.tensorflow import export, host, pylayer, tracer

        with pytest.warns(UserWarning, match="This version of tensorflow has no"):
            for kit in (tf_module_kit, keras_kit, saved_model_kit):
                check_ordinary_model(kit)
    """)


def test_a_module_trains_keras_variables_with_or_without_a_layer():
    ((W, b),) = PAIRS
    bare = kit.custom(lambda _, own, X: X @ own.W + own.b)
    bare.W, bare.b = keras.Variable(W.T), keras.Variable(b)
    layered = kit.custom(lambda _, own, X: own.layer(X))
    layered.layer = keras_kit.dense(PAIRS)
    expected = train(native(PAIRS), SGD(0.1), 2).predict(X)
    for module in (bare, layered):
        close(train(wrap(module), SGD(0.1), 2).predict(X), expected)


def test_an_endpoint_can_have_the_name_of_a_property_of_tf_module(tmp_path):
    names, archive = ("name", "name_scope", "submodules"), ExportArchive()
    for name in names:
        archive.track_and_add_endpoint(name, native(PAIRS), X)
    archive.write_out(tmp_path)
    loaded = tf.saved_model.load(str(tmp_path))
    for name in names:
        close(getattr(loaded, name)(X).numpy(), EXPECTED)
