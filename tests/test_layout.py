"""The rules of docs/architecture.md that import-linter can't see, and that its contracts bite."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.manual import ROOT
from thinc_shims.framework import FRAMEWORK_NAMES

PACKAGE = ROOT / "thinc_shims"
TREES = {
    path.relative_to(PACKAGE): ast.parse(path.read_text("utf-8"))
    for path in sorted(PACKAGE.rglob("*.py"))
}

# A named tuple's methods are public, as are these hooks of Jupyter and of Python's enums.
NOT_PRIVATE = {"_asdict", "_fields", "_make", "_replace", "_repr_html_"}
INTERNAL_MODULE = re.compile(
    r"(torch|jax|flax|keras|paddle|tensorflow|thinc)\..*\b_[a-z]|keras\.src|tensorflow\.python"
    r"|jaxlib|jax\.(core|interpreters)|paddle\.(base|framework|jit\.\w+\.|nn\.layer\.|autograd\.\w+\.)"
)


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*|__internal__", name)) and name not in NOT_PRIVATE


def package_of(path):
    return Path(*path.parts[: 2 if path.parts[0] == "frameworks" else 1])


def is_door(path):
    """Whether it is a file in which other libraries' private names may be used."""
    is_descriptor = path.parts[0] == "frameworks" and path.name == "__init__.py"
    return is_descriptor or path.name in ("_compat.py", "_thinc.py", "_moved.py")


def is_self(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] * is_self(node.value)


DEFINED = {path: set(defined_names(tree)) for path, tree in TREES.items()}


def imported_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((node, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from ((node, f"{node.module}.{alias.name}") for alias in node.names)


def private_uses(path, own, ours):
    """`own` are the names that the file's package defines, and `ours` those of any package."""
    for node in ast.walk(TREES[path]):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            if node.attr not in (ours if is_self(node.value) else own):
                yield node, node.attr
        elif isinstance(node, ast.Attribute) and INTERNAL_MODULE.match(ast.unparse(node)):
            yield node, ast.unparse(node)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            is_key = node.value.startswith("_thinc_shims") or path.parts[0] != "frameworks"
            if is_private(node.value) and node.value not in ours and not is_key:
                yield node, node.value
    for node, name in imported_names(TREES[path]):
        is_ours = name.startswith("thinc_shims.") and not name.endswith(("._thinc", "._moved"))
        if INTERNAL_MODULE.match(name) or (is_ours and is_private(name.rpartition(".")[2])):
            yield node, name


@pytest.mark.parametrize("package", sorted({str(package_of(path)) for path in TREES}))
def test_private_names_are_used_only_at_home_or_through_a_door(package):
    paths = [path for path in TREES if package_of(path) == Path(package)]
    own = {name for path in paths for name in DEFINED[path]}
    ours = set().union(*DEFINED.values())
    found = [
        f"{path}:{node.lineno} {name}"
        for path in paths
        if not is_door(path)
        for node, name in private_uses(path, own, ours)
    ]
    assert not found, "\n".join(found)


def test_the_core_compares_nothing_with_a_frameworks_name():
    found = [
        f"{path}:{node.lineno}"
        for path, tree in TREES.items()
        for node in ast.walk(tree)
        if path.parts[0] != "frameworks" and isinstance(node, ast.Compare | ast.Match)
        for part in ast.walk(node)
        if isinstance(part, ast.Constant) and part.value in (*FRAMEWORK_NAMES, "flax", "pytorch")
    ]
    assert not found


def test_the_table_names_each_folder_and_each_has_the_usual_files():
    folders = {path.parent for path in (PACKAGE / "frameworks").glob("*/__init__.py")}
    assert {folder.name for folder in folders} == set(FRAMEWORK_NAMES)
    usual = {"_compat", "api", "backend", "export", "host", "pylayer", "runtime", "tracer"}
    for folder in folders:  # ONNX has no gradients, so it can't host, and no private names.
        lacks = {"_compat", "api", "host", "pylayer"} if folder.name == "onnx" else set()
        assert usual - {path.stem for path in folder.glob("*.py")} == lacks


# A file, an import that it must not have, and the contract that says so.
BREACHES = [
    ("shims/weights.py", "from thinc_shims import tree", "only from those below it"),
    ("shims/slots.py", "from . import weights", "in a circle"),
    ("frameworks/paddle/masks.py", "from thinc_shims.frameworks.jax import ids", "only Keras's"),
    ("cli/info.py", "from thinc_shims.frameworks.paddle import masks", "through the table"),
    ("frameworks/jax/api.py", "from . import tensors", "even indirectly"),
    ("frameworks/jax/masks.py", "import torch", "Only torch's"),
    ("frameworks/torch/masks.py", "import tensorflow", "Only TensorFlow's"),
    ("exporting/saved_model.py", "import keras", "Only Keras's"),
    ("frameworks/keras/masks.py", "import flax", "Only JAX's"),
    ("spacy/run.py", "import paddle", "Only Paddle's"),
]


def test_each_import_contract_fails_when_its_rule_is_broken(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "thinc_shims", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "setup.cfg", tmp_path)
    for file, statement, _ in BREACHES:
        with (tmp_path / "thinc_shims" / file).open("a") as stream:
            stream.write(f"{statement}\n")
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    report = " ".join(done.stdout.split())
    assert done.returncode == 1 and f"0 kept, {len(BREACHES)} broken" in report
    assert all(contract in report for _, _, contract in BREACHES)
