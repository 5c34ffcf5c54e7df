"""Deciding what becomes of each component, before anything is exported."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from spacy.pipeline.tok2vec import Tok2Vec, Tok2VecListener

from thinc_shims.checkpoint.pipelines import models_of
from thinc_shims.errors import MissingFrameworkError, ShimError

from .foreign import Use, View, is_encoder, uses_in


class Plan(NamedTuple):
    """What becomes of the encoders of spacy-transformers and spacy-curated-transformers.

    Such a component becomes a stock `tok2vec`, which hands on one view in `Doc.tensor`. A
    component that can't get its own view from there has the encoder inline.
    """

    shared: dict[str, View]
    """The encoder components that stay, each with the view that it gives."""

    dropped: list[str]
    """The encoder components that no other will listen to."""

    listeners: dict[str, list[Use]]
    """By component, the layers that will be stock listeners. Each has its upstream's name."""

    inline: dict[str, list[Use]]
    """By component, the layers that will be encoders. Each has its encoder."""


@contextlib.contextmanager
def naming(component: str) -> Iterator[None]:
    """Name the component in our errors."""
    try:
        yield
    except MissingFrameworkError:
        raise
    except ShimError as error:
        raise ShimError(f"Can't export the component {component!r}: {error}") from error


def make_plan(nlp: Any) -> Plan:
    models, order = models_of(nlp), nlp.component_names
    encoders = [name for name, model in models.items() if is_encoder(model)]
    stock = [name for name, component in nlp.components if isinstance(component, Tok2Vec)]

    def last_before(name: str, among: list[str]) -> str | None:
        return next((x for x in reversed(among) if order.index(x) < order.index(name)), None)

    def between(first: str, last: str) -> list[str]:
        return order[order.index(first) + 1 : order.index(last)]

    # An encoder must not overwrite the tensor that a stock tok2vec has left for its listeners.
    in_the_way = {
        other
        for name, model in models.items()
        if any(isinstance(node, Tok2VecListener) for node in model.walk())
        and (source := last_before(name, stock))
        for other in between(source, name)
    }
    writers = {*stock, *(name for name in encoders if name not in in_the_way)}
    plan, heard = Plan({}, [], {}, {}), set()
    for name, model in models.items():
        with naming(name):
            uses = list(uses_in(model))
            source = last_before(
                name, encoders
            )  # It has written the `Doc._.trf_data` that is read.
            if source is None and any(use.encoder is None for use in uses):
                raise ShimError("it listens to a transformer, and none comes before it.")
        views = {use.view for use in uses}
        if source is not None and uses and all(use.encoder is None for use in uses):
            heard.add(source)
            is_free = source in writers and writers.isdisjoint(between(source, name))
            if is_free and views == {plan.shared.get(source, uses[0].view)}:
                plan.shared[source] = uses[0].view
                plan.listeners[name] = [use._replace(upstream=source) for use in uses]
                continue
        if uses:
            plan.inline[name] = [x._replace(encoder=x.encoder or models[str(source)]) for x in uses]
    for name in (name for name in encoders if name not in plan.shared):
        if name in writers and name not in heard:
            plan.shared[name] = View()
        else:
            plan.dropped.append(name)
    return plan
