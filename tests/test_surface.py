"""What programs may rely on. A line of surface.txt that changes or goes is a break.

After adding to the surface, record it with `python -m tests.test_surface`.
"""

import argparse
import ast
import inspect
import re
from importlib import metadata
from pathlib import Path

import pytest
from thinc.api import Shim

import thinc_shims as ts
from tests.manual import ROOT
from thinc_shims import cli
from thinc_shims.checkpoint import checkpoint
from thinc_shims.exporting import plan
from thinc_shims.frameworks.jax.host import ThincFunction
from thinc_shims.hosting import host
from thinc_shims.pylayer import context
from thinc_shims.signatures import signature, specs

RECORD = Path(__file__).with_name("surface.txt")

# What the public functions return or pass to users' code, with the members that are promised.
RETURNED = {
    checkpoint.Restored: None,
    signature.Signature: None,
    specs.Spec: "kind name path dtype shape persistent trainable target",
    specs.Dimension: None,
    specs.BackwardSignature: None,
    specs.InputKind: None,
    specs.OutputKind: None,
    context.Context: None,
    host.Host: None,
    ThincFunction: "__call__ apply params",
    plan.Graph: "op param call module",
}
SHIM = [name for name, x in vars(Shim).items() if inspect.isfunction(x) and name[0] != "_"]
SHIM += ["module", "retain_graph", "strict", "skipped", "device"]


def parameters(function):
    found = inspect.signature(function)
    bare = [x.replace(annotation=x.empty) for x in found.parameters.values()]
    text = str(found.replace(parameters=bare, return_annotation=found.empty))
    return re.sub(r"<(?:class|function) '?(?:[\w.]+\.)?(\w+)[^>]*>", r"\1", text)


def members(cls, names=None):
    if names is None:
        ours = [base for base in cls.__mro__ if base.__module__.startswith("thinc_shims")]
        names = {name for base in ours for name in vars(base) if name[0] != "_"}
        names |= set(getattr(cls, "__dataclass_fields__", ()))
    for name in sorted(names):
        value = getattr(cls, name, None)
        yield f"{cls.__name__}.{name}{parameters(value) if inspect.isroutine(value) else ''}"


def of_name(name):
    value = getattr(ts, name)
    if inspect.ismodule(value):
        yield from (f"{name}.{x}: {getattr(value, x).entry_point_namespace}" for x in value.__all__)
    elif inspect.isfunction(value):
        yield name + parameters(value)
    elif not inspect.isclass(value):
        yield name
    elif issubclass(value, Exception):
        yield f"class {name}({', '.join(base.__name__ for base in value.__bases__)})"
    else:
        yield f"class {name}{parameters(value)}"
        is_shim = issubclass(value, Shim)
        yield from members(value, [x for x in SHIM if hasattr(value, x)] if is_shim else None)


def surface():
    for name in ts.__all__:
        yield from of_name(name)
    for cls, names in RETURNED.items():
        yield from members(cls, names and names.split())
    for entry in sorted(metadata.distribution("thinc-shims").entry_points, key=str):
        yield f"[{entry.group}] {entry.name}{parameters(entry.load())}"
    for extra in sorted(metadata.metadata("thinc-shims").get_all("Provides-Extra")):
        yield f"thinc-shims[{extra}]"
    for name, module in cli.COMMANDS.items():
        module.add_arguments(parser := argparse.ArgumentParser(add_help=False))
        for action in parser._actions:
            assert action.help, action
            flags = " ".join(action.option_strings) or action.dest.upper()
            yield f"thinc-shims {name} {flags} = {action.default}"


def test_the_surface_is_as_recorded():
    assert list(surface()) == RECORD.read_text().splitlines()


def test_type_checkers_see_the_names_that_resolve_lazily():
    tree = ast.parse(inspect.getsource(ts))
    blocks = [x for x in tree.body if isinstance(x, ast.If)]
    (imports,) = [x.body for x in blocks if ast.unparse(x.test) == "TYPE_CHECKING"]
    seen = {name.asname: each.module for each in imports for name in each.names}
    assert seen == {**ts._MODULES, "registry": None} and dir(ts) == sorted(seen)


@pytest.mark.parametrize("name", ts.__all__)
def test_the_reference_has_each_name(name):
    assert re.search(rf"`@?{name}\b", (ROOT / "docs" / "reference.md").read_text("utf-8"))


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in surface()))
