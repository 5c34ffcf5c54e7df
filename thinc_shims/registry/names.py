"""Looking up names without importing every package that has an entry point."""

import difflib
from collections.abc import Callable
from importlib import metadata
from typing import Any

import catalogue

from thinc_shims.errors import LoadError

from . import models

# This is Thinc's own table, so that factories that are registered there are found.
keras_model_fns = catalogue.Registry(("thinc", "keras"), entry_points=True)


def registered(table: catalogue.Registry) -> dict[str, Any]:
    """Return what has been registered in this process, entry points aside."""
    namespace = tuple(table.namespace)
    return {key[-1]: value for key, value in catalogue.REGISTRY.items() if key[:-1] == namespace}


def names(table: catalogue.Registry) -> set[str]:
    """Return the names in a table, with those of entry points, and load none of them."""
    return {*registered(table), *metadata.entry_points(group=table.entry_point_namespace).names}


def find_model(name: str, module: str | None = None) -> Callable[..., Any]:
    """Find the class or factory that is registered as `name`.

    `module` is only ever shown to the user: a file must not choose what gets imported.
    """
    tables = (models, keras_model_fns)
    for table in tables:
        if name in registered(table) or name in names(table):
            return table.get(name)
    near = difflib.get_close_matches(name, sorted(set().union(*map(names, tables))))
    where = f"the module that registers it (it was {module!r})" if module else "its module"
    raise LoadError(
        f"No model is registered as {name!r}."
        + (f" Near names: {', '.join(map(repr, near))}." if near else "")
        + f" Import {where} first, or install the package that has it as an entry point."
    )
