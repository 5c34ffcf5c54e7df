"""A hosted model in a Keras config, from which a `.keras` file makes it again."""

import base64
from typing import Any

from thinc.model import Model

from thinc_shims import _thinc, values
from thinc_shims.errors import ShimError, check_version
from thinc_shims.hosting.guest import Guest
from thinc_shims.layers import converters, wrapper
from thinc_shims.shims.shim import fill_from_outline, options_of, outline_of

VERSION = 1


def describe(guest: Guest) -> dict[str, Any] | None:
    """Describe a hosted model without its weights. Return None if it can't fill an empty slot."""
    model = guest.model
    if _thinc.forward_of(model) is not wrapper.forward or any(
        model.attrs[name] is not getattr(converters, name)
        for name in ("convert_inputs", "convert_outputs")
    ):
        return None
    shim = wrapper.shim_of(model)
    dims = {name: model.get_dim(name) for name in ("nI", "nO") if model.has_dim(name)}
    options = {**options_of(shim), **dims, "dropout": model.attrs.get("dropout_rate")}
    try:
        plain = values.encode([options, guest.shapes.declared], "the host's options")
    except ShimError:  # A function gives the output's shape.
        return None
    if (outline := outline_of(shim)) is None:
        return None
    return {"version": VERSION, "options": plain, "outline": base64.b64encode(outline).decode()}


def rebuild(description: dict[str, Any]) -> tuple[Model, Any]:
    """Make the model that `describe` saw, with new weights. Return it and its `output_shape`."""
    check_version("A hosted model's config", description["version"], VERSION)
    options, output_shape = values.decode(description["options"])
    model = wrapper.wrap(None, **{name: x for name, x in options.items() if name in _OPTIONS})
    fill_from_outline(wrapper.shim_of(model), base64.b64decode(description["outline"]))
    return model, output_shape


_OPTIONS = ("nI", "nO", "dropout", "mixed_precision", "jit_compile", "stop_gradient", "vmap")
