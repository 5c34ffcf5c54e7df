"""What the backends for JAX functions and Flax modules have in common."""

import sys
from typing import Any

import jax
import numpy

from ..backend import Variable
from ..packing import Packed, Rules
from ..process import Seeds
from .runner import OnJax, Values
from .tensors import is_key
from .trees import Leaf


class JaxRules(Rules):
    def reduce(self, obj: Any) -> Any:
        # Functions such as `relu` are objects, which pickle would take apart and not look up.
        if not callable(obj) or not type(obj).__module__.startswith("jax"):
            return None
        name = getattr(obj, "__name__", "")
        for home in (getattr(obj, "__module__", ""), "jax.numpy"):
            if home.startswith(("jax.", "flax.")) and vars(sys.modules[home]).get(name) is obj:
                return getattr, (sys.modules[home], name)
        return None


class JaxModel(OnJax):
    name = "jax"
    passes_masks = True

    rules: Rules = JaxRules()
    dropout_rate: float | None = None
    # What the variables were last listed from, in two parts, and that list.
    _known: tuple[Any, Any, tuple[Variable, ...]] = (None, None, ())

    def __init__(self, module: Any, stream: Leaf | None = None) -> None:
        super().__init__(module)
        # For models that are given their keys, and hold none.
        self.stream = stream or Leaf(new_key(Seeds.fresh()))

    def stream_variable(self) -> Variable:
        return "<rng>", self.stream, "rng"

    def draw(
        self, values: Values, training: bool, is_used: bool = True
    ) -> tuple[jax.Array, Values]:
        """A key for this pass, and the stream's next value. Inference doesn't move it on."""
        following, key = jax.random.split(values[id(self.stream)])
        return key, {id(self.stream): following} if training and is_used else {}

    def reseed(self, generator: numpy.random.Generator) -> None:
        for _, handle, kind in self.variables():
            if kind == "rng":
                state = self.read(handle)
                if is_key(self.value_of(handle)):
                    self.write(handle, generator.integers(2**32, size=state.shape, dtype="uint32"))
                else:  # A count of the keys that were drawn.
                    self.write(handle, numpy.zeros_like(state))

    def __getstate__(self) -> dict[str, Any]:
        module = Packed(self.module, self.rules)
        return {"module": module, "stream": self.stream, "dropout_rate": self.dropout_rate}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, state["module"], state["stream"])
        self.dropout_rate = state["dropout_rate"]


def new_key(generator: numpy.random.Generator) -> jax.Array:
    return jax.random.key(int(generator.integers(2**31)))
