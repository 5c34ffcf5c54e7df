"""The table of frameworks: reading it costs nothing, and adding to it takes one line."""

import shutil
import textwrap

from tests.manual import ROOT
from tests.reference import in_new_process


def test_reading_the_table_imports_no_framework():
    code = """
        import dataclasses, sys
        from thinc_shims import framework

        found = framework.all_frameworks()
        assert tuple(each.name for each in found) == framework.FRAMEWORK_NAMES
        assert all(map(dataclasses.asdict, found))
        assert framework.imported_frameworks() == framework.frameworks_of_class(dict) == []
        Layer = type("Layer", (), {"__module__": "paddle.nn"})
        assert framework.frameworks_of_class(Layer) == [framework.get_framework("paddle")]
        error = framework.missing_package(ModuleNotFoundError(name="flax.nnx"))
        assert "thinc-shims[jax]" in str(error)

        heavy = {"thinc", *(name for each in found for name in (each.name, *each.packages))}
        assert not heavy & {name.partition(".")[0] for name in sys.modules}
    """
    in_new_process(code)


# The framework itself, whose dropout draws from a global generator.
LIBRARY = """
    import numpy

    generator = numpy.random.default_rng()

    class Linear:
        def __init__(self, nO, nI):
            self.W = generator.standard_normal((nI, nO), "float32")

        def dropout_mask(self, X):
            return (generator.random(X.shape) < 0.8).astype("float32") / 0.8
"""

FOLDER = {
    "__init__.py": """
        from thinc_shims.framework import Framework

        FRAMEWORK = Framework("fifth", packages=("fifth",))
    """,
    "backend.py": """
        import fifth, numpy
        from thinc_shims.backend.builtin import BuiltinBackend

        class FifthBackend(BuiltinBackend):
            name = "fifth"

            @classmethod
            def accepts(cls, module):
                return isinstance(module, fifth.Linear)

            def is_tensor(self, obj):
                return isinstance(obj, numpy.ndarray)

            def to_tensor(self, array):
                return array

            def to_array(self, tensor):
                return tensor

            def variables(self):
                return [("W", self.module, "trainable")]

            def read(self, handle):
                return handle.W

            def write(self, handle, array):
                handle.W = array

            def infer(self, inputs, mode):
                return inputs.args[0] @ self.module.W

            def record(self, inputs, mode):
                (X,), module = inputs.args, self.module
                mask = module.dropout_mask(X) if mode.training else 1

                def backward(outputs, gradients, loss_scale, retain_graph):
                    (dY,) = gradients
                    return [dY @ module.W.T * mask], [(module, (X * mask).T @ dY)]

                return (X * mask) @ module.W, backward
    """,
    "runtime.py": """
        from thinc_shims.backend.runtime import Runtime
        from .backend import FifthBackend

        class FifthRuntime(Runtime):
            name = "fifth"

            def backends(self):
                return (FifthBackend,)

        RUNTIME = FifthRuntime()
    """,
    "rng.py": """
        import fifth, numpy
        from thinc_shims.backend.runtime import GlobalRng

        class FifthRng(GlobalRng):
            def seed(self, seed):
                fifth.generator = numpy.random.default_rng(seed)

            def get_state(self):
                return fifth.generator.bit_generator.state

            def set_state(self, state):
                fifth.generator.bit_generator.state = state

        RNG = FifthRng()
    """,
}

USE = """
    import sys
    sys.path.insert(0, sys.argv[1])
    import thinc_shims as ts
    from tests.reference import random, same, train

    assert ts.__file__.startswith(sys.argv[1])
    ts.fix_random_seed(0)
    assert "fifth" not in sys.modules
    import fifth

    def make(seed):
        ts.fix_random_seed(seed)
        return ts.Checkpoint(model=ts.wrap(fifth.Linear(3, 4)), optimizer=ts.Adam(0.1))

    def trained(run, steps=3):
        return ts.parameters(train(run.model, run.optimizer, steps, X))

    def loss(run):
        return ((run.model.predict(X) - 1) ** 2).mean()

    X, run = abs(random(8, 4)), make(0)
    before = loss(run)
    trained(run, 60)
    assert run.model.name == "fifth" and loss(run) < before / 4

    assert same(trained(make(1)), trained(make(1)))
    assert not same(trained(make(1)), trained(make(2)))

    run.save(sys.argv[1] + "/run.h5")
    expected, resumed = trained(run), make(3)
    resumed.restore(sys.argv[1] + "/run.h5")
    assert same(trained(resumed), expected)
"""


def test_a_fifth_framework_is_one_folder_and_one_line(tmp_path):
    package = shutil.copytree(ROOT / "thinc_shims", tmp_path / "thinc_shims")
    (tmp_path / "fifth.py").write_text(textwrap.dedent(LIBRARY))
    (folder := package / "frameworks" / "fifth").mkdir()
    for name, code in FOLDER.items():
        (folder / name).write_text(textwrap.dedent(code))
    table, opening = package / "framework.py", "FRAMEWORK_NAMES = (\n"
    table.write_text(table.read_text("utf-8").replace(opening, f'{opening}    "fifth",\n'), "utf-8")
    in_new_process(USE, tmp_path)
