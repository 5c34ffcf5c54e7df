"""Replacing the models of a live pipeline with their ONNX forms, each checked on sample texts."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy
from spacy.pipeline.tok2vec import Tok2VecListener
from thinc.model import Model
from thinc.types import Padded, Ragged
from thinc.util import is_xp_array

from thinc_shims import _thinc, pytree
from thinc_shims.checkpoint.pipelines import models_of
from thinc_shims.errors import ShimError
from thinc_shims.exporting.archive import onnx_bytes
from thinc_shims.exporting.quantizing import quantize, relative_error
from thinc_shims.framework import get_framework
from thinc_shims.layers import sequences
from thinc_shims.layers.padding import Batch, Padding, items_of
from thinc_shims.layers.wrapper import shim_of, wrap
from thinc_shims.shims.shim import fill, settings_of
from thinc_shims.tree import wrapped_models

from . import architecture, foreign
from .foreign import Use, View
from .plan import Plan, naming

# How far a float32 export may be from the live model on the samples, relative to its outputs.
TOLERANCE = 1e-3

Say = Callable[[str], None]


class Converter:
    """One pipeline's conversion, which leaves it fit only for saving."""

    def __init__(
        self, nlp: Any, texts: Sequence[str], int8: bool, say: Say, spare_texts: Sequence[str]
    ) -> None:
        """Run the live pipeline. The spare texts are for the layers that the others don't reach."""
        self.nlp, self.int8, self.say = nlp, int8, say
        self.packages: set[str] = set()  # Those of the tokenizers.
        self._models, self._inputs = models_of(nlp), dict[int, Any]()
        self._encoders: dict[tuple[int, View], Model] = {}
        layers = [node for _, node in self._wrapped()]
        self.docs = self._run(texts, layers)
        if unreached := [layer for layer in layers if id(layer) not in self._inputs]:
            self._run(spare_texts, unreached)

    def _run(self, texts: Sequence[str], layers: list[Model]) -> list[Any]:
        """Run all components, the disabled ones too, and record the inputs of these layers."""
        docs = [self.nlp.make_doc(text) for text in texts]
        with contextlib.ExitStack() as stack:
            for layer in layers:
                stack.enter_context(_recording(layer, self._inputs))
            for _, component in self.nlp.components:
                pipe = getattr(component, "pipe", None)
                docs = list(pipe(docs) if pipe else map(component, docs))
        return docs

    def _wrapped(self) -> list[tuple[str, Model]]:
        found = {
            id(node): (name, node)
            for name, model in self._models.items()
            for _, node, _ in wrapped_models(model)
        }
        return list(found.values())

    def convert(self, plan: Plan) -> dict[str, Model]:
        """Convert all models. Return those of the encoder components, which need new components."""
        for name, node in self._wrapped():
            with naming(name):
                self._convert_wrapped(name, node)
        shared = {}
        for name, view in plan.shared.items():
            uses = [x for each in plan.listeners.values() for x in each if x.upstream == name]
            with naming(name):
                shared[name] = self._encoder(name, self._models[name], view, uses[:1])
        for name, uses in plan.listeners.items():
            for use in uses:
                width = shared[use.upstream].get_dim("nO")
                self._replace(name, use.node, Tok2VecListener(use.upstream, width))
        for name, uses in plan.inline.items():
            for use in uses:
                with naming(name):
                    self._replace(name, use.node, self._encoder(name, use.encoder, use.view, [use]))
        return shared

    def _replace(self, name: str, old: Model, new: Model) -> None:
        component = self.nlp.get_pipe(name)
        if component.model is old:
            component.model = new
        else:
            component.model.replace_node(old, new)

    def _convert_wrapped(self, name: str, layer: Model) -> None:
        if (X := self._inputs.get(id(layer))) is None:
            raise ShimError(
                f"its layer {layer.name!r} didn't run on the sample texts. Pass texts on which "
                "it does, with --check."
            )
        expected, module = layer.predict(copy.deepcopy(X)), shim_of(layer).module
        if hasattr(module, "merge_adapters"):
            module.merge_adapters()
        self._install(name, layer, X, lambda: layer.predict(copy.deepcopy(X)), expected)

    def _encoder(self, name: str, live: Any, view: View, uses: list[Use]) -> Model:
        """Make the ONNX form of another package's encoder, and compare it with a live use."""
        if (done := self._encoders.get((id(live), view))) is not None:
            return done.copy()
        found = foreign.describe(live, view)
        model = architecture.OnnxTransformer(found.width)
        architecture.configure(model, found.settings, found.tokenizer)
        fill(shim_of(layer := model.layers[0]), found.module)
        with _recording(layer, self._inputs):
            own = model.predict(self.docs)
        expected = self._live_vectors(uses[0], live) if uses else own
        self._install(
            name, layer, self._inputs[id(layer)], lambda: model.predict(self.docs), expected
        )
        self.packages.update(filter(None, [found.package]))
        self._encoders[id(live), view] = model
        return model

    def _live_vectors(self, use: Use, encoder: Model) -> Any:
        for _, component in self.nlp.components:  # A later one may have replaced its annotations.
            if getattr(component, "model", None) is encoder:
                component.set_annotations(self.docs, component.predict(self.docs))
        return use.node.predict(self.docs)

    def _install(
        self, name: str, layer: Model, X: Any, run: Callable[[], Any], expected: Any
    ) -> None:
        """Put the ONNX form of a layer's model into it, so that `run` gives what is expected."""
        is_padded, wanted = _thinc.forward_of(layer) is sequences.forward, _arrays(expected)
        self.say(f"{name}: exporting {type(shim_of(layer).module).__name__}")
        graph = onnx_bytes(layer, _shortened(X) if is_padded else copy.deepcopy(X))
        _put(layer, graph)
        if (error := _error(_arrays(run()), wanted)) > TOLERANCE:
            raise ShimError(f"on the sample texts its export is {error:.2%} off the live model.")
        if self.int8:
            self.say(f"{name}: quantizing")
            result = quantize(graph, _padded(X) if is_padded else _arrays(X))
            _put(layer, result.graph)
            self.say(f"{name}: {result.describe(_arrays(run()), wanted)}")


def _error(found: list[numpy.ndarray], expected: list[numpy.ndarray]) -> float:
    if [x.shape for x in found] != [x.shape for x in expected]:
        raise ShimError("on the sample texts its export gives other shapes than the live model.")
    return relative_error(found, expected)


def _put(layer: Model, graph: bytes) -> None:
    module = get_framework("onnx").module("model").OnnxModel(graph)
    stop_gradient = settings_of(shim_of(layer)).stop_gradient
    layer.shims[0] = wrap(module, stop_gradient=stop_gradient).shims[0]
    layer.attrs.pop("dropout_rate", None)


@contextlib.contextmanager
def _recording(layer: Model, inputs: dict[int, Any]) -> Iterator[None]:
    """Keep the largest input that the layer gets inside the block."""
    forward = _thinc.forward_of(layer)

    def size(X: Any) -> int:
        return sum(array.size for array in _arrays(X))

    def record(model: Model, X: Any, is_train: bool) -> Any:
        if size(X) > size(inputs.get(id(layer))):
            inputs[id(layer)] = copy.deepcopy(X)
        return forward(model, X, is_train)

    _thinc.set_forward(layer, record)
    try:
        yield
    finally:
        _thinc.set_forward(layer, forward)


def _arrays(X: Any) -> list[numpy.ndarray]:
    """List the arrays in a batch. A `Ragged` or a `Padded` counts by its data."""
    found = pytree.leaves(X, lambda x: is_xp_array(x) or isinstance(x, Ragged | Padded))
    return [x if is_xp_array(x) else x.data for x in found]


def _shortened(X: Any) -> list[numpy.ndarray]:
    """Make a small example, since the export runs the model on it at many sizes."""
    longest = max(items_of(X, "X"), key=len)
    return [longest[:7].copy(), longest[-5:].copy()]


def _padded(X: Any) -> list[numpy.ndarray]:
    padding = Padding(batch := Batch(X, "X"))
    return [padding.pad(batch.items, "X"), padding.mask]
