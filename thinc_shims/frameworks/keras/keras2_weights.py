"""Pairing the arrays in a whole-model h5 file with the variables of a Keras 3 model."""

from typing import Any

import h5py
import keras
import numpy

from thinc_shims.errors import UNCHANGED, LoadError

from . import _compat, members
from .config import Config
from .keras2_config import GRAPHS, legal_name
from .keras2_losses import loss_layers

_ADVICE = f"Build the model as it was when it was saved. {UNCHANGED}"


def read_weights(group: h5py.Group, saved: Config, model: keras.Layer, keras2: bool) -> list[Any]:
    """Read the saved values, in the order of `model.weights`."""
    _compat.require_tracked_lists(model)  # The file depends on their order.
    names = [n for n in _strings(group, "layer_names") if _strings(group[n], "weight_names")]
    layers = [layer for layer in _children(model) if layer.weights]
    if len(names) > len(layers):  # The model was loaded without its added losses.
        names = [name for name in names if name not in loss_layers(saved)]
    if len(names) != len(layers):
        raise LoadError(
            f"Can't load the weights: {len(names)} layers with weights were saved "
            f"({', '.join(names[:20])}), but the model has {len(layers)}. {_ADVICE}"
        )
    specs = {_name(spec): spec for spec in _layer_specs(saved)}
    values: dict[int, Any] = {}
    for name, layer in zip(names, _in_order(layers, names), strict=True):
        trainable, rest = _variables(layer, specs.get(legal_name(name)), True, keras2)
        values.update(_read_group(group[name], trainable + rest, name))
    own = [v for part in members.own_variables(model) for v in part]
    if "top_level_model_weights" in group:
        own = [v for v in own if any(v is weight for weight in model.weights)]
        values.update(_read_group(group["top_level_model_weights"], own, model.name))
    if keras2:  # It didn't save a stateful layer's states.
        states = [v for layer in members.flatten(model) for v in _states(layer)]
        values.update({id(v): numpy.zeros(v.shape, v.dtype) for v in states})
    for variable in model.weights:
        if id(variable) not in values:
            raise LoadError(f"Can't load '{variable.path}': it wasn't saved. {_ADVICE}")
    return [values[id(variable)] for variable in model.weights]


def _strings(group: h5py.Group, key: str) -> list[str]:
    """Read a list of names, which Keras splits over numbered attributes when it is long."""
    parts = [group.attrs[key]] if key in group.attrs else []
    while key not in group.attrs and f"{key}{len(parts)}" in group.attrs:
        parts.append(group.attrs[f"{key}{len(parts)}"])
    return [x.decode() if isinstance(x, bytes) else x for part in parts for x in part]


def _config(spec: Config | None) -> Config:
    config = spec["config"] if spec else {}
    return {"layers": config} if isinstance(config, list) else config


def _name(spec: Config) -> str:
    return legal_name(spec.get("name") or _config(spec).get("name", ""))


def _layer_specs(spec: Config | None) -> list[Config]:
    is_graph = spec is not None and spec["class_name"] in (*GRAPHS, "Sequential")
    return _config(spec)["layers"] if is_graph else []


def _children(layer: keras.Layer) -> list[keras.Layer]:
    children = layer.layers if isinstance(layer, keras.Model) else members.sublayers(layer)
    return list({id(child): child for child in children}.values())


def _in_order(layers: list[keras.Layer], names: list[str]) -> list[keras.Layer]:
    """Sort the layers by the saved names, if they have them.

    Keras 2 and 3 sort some graphs differently.
    """
    by_name = {layer.name: layer for layer in layers}
    names = [legal_name(name) for name in names]
    return [by_name[name] for name in names] if sorted(by_name) == sorted(names) else layers


def _states(layer: keras.Layer) -> list[keras.Variable]:
    stateful = isinstance(layer, keras.layers.RNN) and layer.stateful
    return keras.tree.flatten(layer.states or []) if stateful else []


def _sublayers(layer: keras.Layer, spec: Config | None) -> list[tuple[keras.Layer, Config | None]]:
    """List the sublayers in their saved order, each with its saved config where there is one."""
    children, config = _children(layer), _config(spec)
    if isinstance(layer, keras.layers.Wrapper):
        return [(child, config.get("layer")) for child in children]
    specs = {_name(x): x for x in _layer_specs(spec)}
    by_name = {child.name: child for child in children if child.weights}
    if by_name.keys() <= specs.keys():
        return [(by_name[name], x) for name, x in specs.items() if name in by_name]
    # The automatic names differ, so follow the order in which the classes were saved.
    pairs, remaining = [], iter(specs.values())
    for child in children:
        kind = type(child).__name__
        if child.weights or isinstance(child, keras.Model):
            same = (x for x in remaining if kind == _kind(x))
            pairs.append((child, next(same, None)))
    return pairs


def _kind(spec: Config) -> str:
    return "Functional" if spec["class_name"] == "Model" else spec["class_name"].split(">")[-1]


def _variables(
    layer: keras.Layer, spec: Config | None, trainable: bool, keras2: bool
) -> tuple[list[keras.Variable], list[keras.Variable]]:
    """List the variables that were trainable when the file was written, and the others.

    The file lists them in that order, so the saved flags count, not the present ones.
    """
    trainable = trainable and _config(spec).get("trainable", True)
    weights = {id(v) for v in layer.weights} - {id(v) for v in _states(layer) if keras2}
    own = tuple([v for v in part if id(v) in weights] for part in members.own_variables(layer))
    parts = [own if trainable else ([], own[0] + own[1])]
    for child, child_spec in _sublayers(layer, spec):
        frozen = child_spec is None and (not trainable or (layer.trainable and not child.trainable))
        parts.append(_variables(child, child_spec, not frozen, keras2))
    if keras2 and isinstance(layer, keras.Model):
        parts.append(parts.pop(0))
    first, rest = ([v for part in parts for v in part[i]] for i in (0, 1))
    if trainable:
        return first, rest
    return [], first + rest if keras2 else [v for v in layer.weights if id(v) in weights]


def _read_group(group: h5py.Group, variables: list[keras.Variable], layer: str) -> dict[int, Any]:
    variables = list({id(v): v for v in variables}.values())
    names = _strings(group, "weight_names")
    if len(names) != len(variables):
        raise LoadError(
            f"Can't load layer '{layer}': {len(names)} weights were saved, but it has "
            f"{len(variables)}. {_ADVICE}"
        )
    roles = [name.rpartition("/")[2].partition(":")[0] for name in names]
    expected = [v.name for v in variables]
    if roles != expected and sorted(roles) == sorted(expected):
        raise LoadError(
            f"Can't load layer '{layer}': its weights were saved in the order {roles}, but it "
            f"has them as {expected}. {_ADVICE}"
        )
    arrays = [numpy.asarray(group[name]) for name in names]
    # HDF5 has no bfloat16, and returns its values as opaque bytes.
    arrays = [x.view("bfloat16") if x.dtype == "V2" else x for x in arrays]
    for index in range(len(arrays)):
        if expected[index : index + 3] == ["kernel", "recurrent_kernel", "bias"]:
            arrays[index : index + 3] = _from_cudnn(*arrays[index : index + 3])
    for name, array, variable in zip(names, arrays, variables, strict=True):
        if array.shape != tuple(variable.shape):
            raise LoadError(
                f"Can't load '{name}' of layer '{layer}': saved as {array.shape}, but the "
                f"model has {tuple(variable.shape)}. {_ADVICE}"
            )
    return dict(zip(map(id, variables), arrays, strict=True))


def _from_cudnn(kernel: Any, recurrent: Any, bias: Any) -> list[Any]:
    """Convert a cell's weights if they have cuDNN's layout, which its two biases in a row show.

    There the memory of each gate's matrix is that of its transpose.
    """
    if kernel.ndim != 2 or recurrent.ndim != 2 or bias.shape != (2 * recurrent.shape[1],):
        return [kernel, recurrent, bias]
    gates = recurrent.shape[1] // recurrent.shape[0]
    kernel, recurrent = (
        numpy.hstack([gate.reshape(gate.shape[::-1]).T for gate in numpy.hsplit(matrix, gates)])
        for matrix in (kernel, recurrent)
    )
    biases = bias.reshape(2, -1)
    return [kernel, recurrent, biases.sum(axis=0) if gates == 4 else biases]
