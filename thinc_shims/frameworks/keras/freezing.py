"""Freezing some of a Keras model's weights, and leaving the others as they are."""

from collections.abc import Collection, Sequence

import keras

from thinc_shims.backend.contract import Variable

from . import members


def set_frozen(
    module: keras.Layer,
    variables: Sequence[Variable],
    handles: Collection[keras.Variable],
    frozen: bool,
) -> None:
    """Set the flags of these weights, and those of the layers that hold them.

    A layer's flag decides whether a BatchNormalization updates its statistics, and whether Keras
    lists the weights below it as trainable. Setting it overwrites all flags below it.
    """
    chosen = set(map(id, handles))
    weights = {id(x): x for _, x, kind in variables if kind in ("trainable", "frozen")}
    trained = {id(x) for _, x, kind in variables if kind == "trainable"}
    trained = trained - chosen if frozen else trained | chosen
    flags = []
    for layer in members.parents_first(module):
        below, flag = set(map(id, layer.variables)), layer.trainable
        if not chosen.isdisjoint(below):
            is_done = members.own_variables(layer)[0] and trained.isdisjoint(below)
            flag = (flag and not is_done) if frozen else True
        flags.append((layer, flag))
    for layer, flag in flags:
        if layer.trainable != flag:
            layer.trainable = flag
    for key, weight in weights.items():
        weight.trainable = key in trained
