"""Taking away the private names that a `_compat.py` or `_thinc.py` declares."""

import contextlib

from thinc_shims.private_api import Private


def declared(module):
    """The module's declarations, by the names of their variables."""
    return {name: value for name, value in vars(module).items() if isinstance(value, Private)}


@contextlib.contextmanager
def removed(private):
    """Act as if a release had renamed it. Deleting it would break the library's own code."""
    before = dict(vars(private))
    vars(private).pop("value", None)
    vars(private).update(name=f"{private.name}_is_gone", _has_warned=False)
    try:
        yield
    finally:
        vars(private).clear()
        vars(private).update(before)
