"""The one shim, which gives the model of any backend Thinc's life cycle."""

import contextlib
import copy
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from thinc.model import Model
from thinc.shims import Shim
from thinc.types import ArgsKwargs

from ..arrays import Array
from ..errors import LoadError, ShimError
from ..optimizers.step import Key
from ..storage import container
from . import loading, saving
from .backend import Backend
from .backprop import Backprop
from .building import build
from .empty import empty_outputs, has_empty
from .identity import Owner
from .lookup import backend_for
from .process import Seeds, check_fork
from .saved import Saved, read_bytes, read_file
from .statistics import Snapshot, restore, snapshot
from .tensors import describe, input_spec
from .weights import PARAMETERS, Weights


class FrameworkShim(Shim):
    """Holds a model, or with None an empty slot that `from_bytes` fills."""

    retain_graph = False
    """Whether a backprop may be called more than once. Its gradients then add."""

    strict = True
    """Whether loading refuses data that has more or fewer tensors than the model."""

    skipped: tuple[str, ...] = ()
    """The paths that the last load left out."""

    layer_name = "shim"
    input_spec: Any = None
    id: Owner

    _serialize_model: Callable[[Any], bytes] | None = None
    _deserialize_model: Callable[[Any, bytes, Any], Any] | None = None
    _trusts_saved_code = False
    _initializing = False
    _weights: Weights | None = None
    _clean_statistics: Snapshot | None = None

    def __init__(self, model: Any, config: Any = None, optimizer: Any = None) -> None:
        super().__init__(None, config, optimizer)
        self.id = Owner.new()
        self._seeds = Seeds.generator
        self._model = model

    # The wrapped model

    @property
    def module(self) -> Any:
        """The wrapped object, which holds the weights. None in an empty slot."""
        if self._weights is None:
            return None
        self._weights.settle()
        return self._weights.backend.module

    @property
    def _model(self) -> Any:
        """The name under which code that was written for Thinc's shims finds the module."""
        return self.module

    @_model.setter
    def _model(self, module: Any) -> None:
        self._weights = None if module is None else self._adopt(self._new_backend(module))

    def _new_backend(self, module: Any) -> Backend:
        return backend_for(module)(module)

    def _adopt(self, backend: Backend) -> Weights:
        check_fork(backend)
        weights = Weights(backend, self.id).refresh()
        for slot in weights.of_kind(*PARAMETERS):
            if slot.key[0] is self.id:
                weights.set_gradient(slot, None)  # Left over from training at home.
        return weights

    @property
    def weights(self) -> Weights:
        """The model's variables as they are now."""
        check_fork(self.backend)
        return self._weights.refresh()  # type: ignore[union-attr]

    @property
    def backend(self) -> Backend:
        if self._weights is None:
            raise ShimError(
                f"{self.label}: there is no model yet. Fill the slot with from_bytes or from_disk."
            )
        return self._weights.backend

    @property
    def label(self) -> str:
        inside = "empty" if self._weights is None else type(self.backend.module).__name__
        return f"Layer {self.layer_name!r} ({inside})"

    @contextlib.contextmanager
    def blame(self, action: Callable[[], str] | None = None) -> Iterator[None]:
        """Name the layer in our errors. With `action`, make ours of the framework's errors too."""
        try:
            yield
        except ShimError as error:
            if not str(error).startswith("Layer "):
                error.args = (f"{self.label}: {error}",)
            raise
        except Exception as error:
            # Programs catch these by type, to try again with a smaller batch.
            if action is None or type(error).__name__.endswith(("MemoryError", "ExhaustedError")):
                raise
            raise ShimError(f"{self.label}: {action()}\n{type(error).__name__}: {error}") from error

    def __str__(self) -> str:
        if self._weights is None:
            return self.label
        weights = self.weights
        trainable, total = (
            sum(weights.read(slot).size for slot in weights.of_kind(*kinds))
            for kinds in (("trainable",), (*PARAMETERS, "buffer"))
        )
        return (
            f"{self.backend.summary()}\nTotal params: {total:,}\nTrainable params: {trainable:,}\n"
            f"Non-trainable params: {total - trainable:,}"
        )

    # Running

    def __call__(self, inputs: ArgsKwargs, is_train: bool) -> tuple[Any, Callable[..., Any]]:
        return self.begin_update(inputs) if is_train else (self.predict(inputs), self.no_backprop)

    def no_backprop(self, _gradient: Any) -> Any:
        raise ShimError(
            f"{self.label}: the forward pass ran with is_train=False and kept no graph. "
            "Use begin_update to get gradients."
        )

    def predict(self, inputs: ArgsKwargs) -> Any:
        with self._running(inputs):
            outputs = self._prepare(inputs)
            return self.backend.predict(inputs) if outputs is None else outputs

    def begin_update(self, inputs: ArgsKwargs) -> tuple[Any, Callable[[Any], ArgsKwargs]]:
        backend = self.backend
        with self._running(inputs):
            outputs, pullback = self._prepare(inputs), None
            weights = self.weights
            if self._seeds is not Seeds.generator and Seeds.generator is not None:
                self._seeds = Seeds.generator
                backend.reseed(Seeds.generator)
            if outputs is None:
                statistics = snapshot(weights)
                try:
                    outputs, pullback = backend.forward(inputs)
                except BaseException:
                    restore(self.weights, statistics)
                    raise
                if has_empty(backend, inputs):
                    restore(self.weights, statistics, only_spoilt=True)
                if self._clean_statistics is None:
                    self._clean_statistics = statistics
        backward = Backprop(weights, inputs, outputs, pullback)

        def backprop(d_outputs: Any) -> ArgsKwargs:
            backend.retain_graph = self.retain_graph
            with self.blame(lambda: "the backward pass failed."):
                return backward(d_outputs)

        return outputs, backprop

    @contextlib.contextmanager
    def _running(self, inputs: ArgsKwargs) -> Iterator[None]:
        backend = self.backend
        with self.blame(
            lambda: (
                f"the model failed on the input {describe(backend, inputs)}. "
                "Check that it takes these shapes and types."
            )
        ):
            if not isinstance(inputs, ArgsKwargs):
                raise ShimError(f"The inputs must be an ArgsKwargs, not {type(inputs).__name__}.")
            check_fork(backend)
            self._weights.settle()  # type: ignore[union-attr]
            needs_spec = self.input_spec is None and (self._initializing or backend.needs_example())
            yield
            if needs_spec:
                self.input_spec = input_spec(backend, inputs)

    @contextlib.contextmanager
    def initializing(self) -> Iterator[None]:
        """Record the input of the passes inside, and undo what they do to a model's state."""
        statistics, self._initializing = snapshot(self.weights), True
        try:
            yield
        finally:
            self._initializing = False
            restore(self.weights, statistics)

    def _prepare(self, inputs: ArgsKwargs) -> Any | None:
        """Build the model if it is lazy. For an empty batch, give the outputs."""
        if has_empty(self.backend, inputs):
            return empty_outputs(self.weights, inputs)
        build(self.backend, inputs)
        return None

    # Training

    def set_dropout(self, rate: float, inputs: ArgsKwargs) -> None:
        """`inputs` builds a lazy model, some of whose dropout layers may not exist yet."""
        if self.backend.is_lazy():
            self.predict(inputs)
        self.backend.set_dropout(rate)

    def finish_update(self, optimizer: Callable[..., Any]) -> None:
        if self._weights is None:
            return
        with self.blame():
            refused = self.weights.step(optimizer)
        statistics, self._clean_statistics = self._clean_statistics, None
        spoilt = restore(self._weights, statistics or {}, only_spoilt=True)
        if refused or spoilt:
            what = (
                f"skipped a step, because the gradient of {refused[0]!r}"
                if refused
                else f"put its statistics back, because {spoilt[0]!r}"
            )
            warnings.warn(
                f"{self.label}: {what} holds a NaN or an infinity. "
                "Check the inputs, the loss and the learning rate.",
                RuntimeWarning,
                stacklevel=3,
            )

    @contextlib.contextmanager
    def use_params(self, params: Mapping[Key, Array] | None) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if params and self._weights is not None:
                with self.blame():
                    stack.enter_context(self.weights.using(params))
            yield

    def to_device(self, device_type: str, device_id: int = 0) -> None:
        with self.blame():
            if device_type not in ("cpu", "gpu"):
                raise ShimError(f"There is no device type {device_type!r}. Use 'cpu' or 'gpu'.")
            if self._weights is not None:
                self.backend.to_device(max(device_id, 0) if device_type == "gpu" else None)

    # Copies

    def copy(self) -> "FrameworkShim":
        # Model.copy copies each shim alone. To keep weights that two shims share shared, the
        # copies need one memo, and the only thing that spans them is the caller's `seen`.
        caller = sys._getframe(1)
        seen = caller.f_locals["seen"] if caller.f_code is Model._copy.__code__ else {}
        memo = seen.setdefault(FrameworkShim, {})
        owners: list[int] = [self.id]
        if self._weights is not None:
            owners += [slot.key[0] for slot in self.weights.slots]
        for owner in owners:
            if id(owner) not in memo:
                memo[id(owner)] = Owner.new()
        copied = copy.deepcopy(self, memo)
        if copied._weights is not None:
            copied.backend.reseed(Seeds.fresh())  # Or clones would all drop the same units.
        return copied

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_seeds": None, "_clean_statistics": None}
        if self._weights is not None:
            state["_weights"] = (self.backend, self.weights.progress())
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _seeds=Seeds.generator)
        self.id.claim()
        if state.get("_weights") is not None:
            backend, progress = state["_weights"]
            self._weights = Weights(backend, self.id)
            self.weights.resume(progress)

    # Saving

    def to_bytes(self) -> bytes:
        with self.blame():
            return container.dumps(*self._contents())

    def to_disk(self, path: str | Path) -> None:
        with self.blame():
            container.dump(path, *self._contents())

    def _contents(self) -> saving.Contents:
        weights = None if self._weights is None else self.weights
        return saving.contents(
            weights, self.cfg, self.input_spec, self._serialize_model, self._trusts_saved_code
        )

    def from_bytes(self, data: Any, *, strict: bool | None = None) -> "FrameworkShim":
        """Load all or nothing. `strict=False` skips tensors that only one side has, and warns."""
        with self._loading():
            self._load(read_bytes(data), strict)
        return self

    def from_disk(self, path: str | Path, *, strict: bool | None = None) -> "FrameworkShim":
        with self._loading(), read_file(path) as saved:
            self._load(saved, strict)
        return self

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        with self.blame():
            try:
                yield
            except (ShimError, OSError, MemoryError):
                raise
            except Exception as error:
                raise LoadError(f"Can't load the data: {type(error).__name__}: {error}") from error

    def _load(self, saved: Saved, strict: bool | None) -> None:
        loaded = loading.load(
            saved,
            None if self._weights is None else self.weights,
            lambda module: self._adopt(self._new_backend(module)),
            strict=self.strict if strict is None else strict,
            deserialize=self._deserialize_model,
            trusts_code=self._trusts_saved_code,
        )
        self._weights, self.skipped = loaded.weights, loaded.skipped
        self.cfg, self.input_spec, self._clean_statistics = saved.config, saved.inputs, None
        if loaded.weights is not None:
            loaded.weights.settle()  # A host takes the new values over.
        for note in loaded.notes:
            warnings.warn(f"{self.label}: {note}", stacklevel=3)
