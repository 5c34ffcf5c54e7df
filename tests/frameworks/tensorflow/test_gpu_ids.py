"""A GPU answers an id out of range with zeros, so with one the graphs check their lookups."""

import numpy
import pytest
import tensorflow as tf

from tests.kits import keras_kit, tf_module_kit
from tests.reference import close, random
from thinc_shims import gradients, wrap
from thinc_shims.frameworks.tensorflow import graphs, slicing


@pytest.mark.parametrize("kit_with_table", [keras_kit, tf_module_kit])
def test_the_graphs_assert_their_ids_and_compute_the_same(kit_with_table, monkeypatch):
    conditions, table, ids = [], random(5, 3), numpy.array([[4, 0, 4]])

    def noting(condition, data, original=tf.debugging.Assert):
        conditions.extend(data)
        return original(condition, data)

    for module in (graphs, slicing):
        monkeypatch.setattr(module, "gpu_count", lambda: 1)
    monkeypatch.setattr(tf.debugging, "Assert", noting)
    model = wrap(kit_with_table.embedding(table))
    close(model.predict(ids), table[ids])
    assert "not in the range 0 to 4" in conditions.pop()
    conditions.clear()
    Y, backprop = model.begin_update(ids)
    backprop(numpy.ones_like(Y))
    assert "not in the range 0 to 4" in conditions.pop()
    close(*[each[:, 0] for each in gradients(model).values()], numpy.array([1, 0, 0, 0, 2]))
