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

from .. import devices
from ..arrays import Array
from ..errors import LoadError, ShimError
from ..optimizers.step import Key
from ..storage import container
from . import loading, options, saving
from .backend import Backend
from .backprop import Backprop
from .blame import Blame
from .building import build
from .empty import empty_outputs, has_empty
from .identity import Owner
from .lookup import backend_for
from .moving import follow_thinc, move
from .process import Seeds, check_fork
from .saved import Saved, read_bytes, read_file
from .scaling import LossScale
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

    _loss_scale: LossScale | None = None

    layer_name = "shim"
    input_spec: Any = None
    id: Owner

    _serialize_model: Callable[[Any], bytes] | None = None
    _deserialize_model: Callable[[Any, bytes, Any], Any] | None = None
    _options: Mapping[str, Any] = {}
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
        options.apply(backend, self._options)
        follow_thinc(backend)
        weights = Weights(backend, self.id).refresh()
        for slot in weights.of_kind(*PARAMETERS):
            if slot.key[0] is self.id:
                weights.set_gradient(slot, None)  # Left over from training at home.
        return weights

    def _configure(self, mixed_precision: Any, grad_scaler: Any, jit_compile: Any = False) -> None:
        self._options = options.chosen(mixed_precision=mixed_precision, jit_compile=jit_compile)
        if grad_scaler is not None:
            self._loss_scale = LossScale.like(grad_scaler)
        elif mixed_precision and mixed_precision != "bfloat16":
            self._loss_scale = LossScale()
        if self._weights is not None:
            options.apply(self.backend, self._options)

    def _active_scale(self) -> LossScale | None:
        return self._loss_scale if self._loss_scale and self.backend._scales_loss() else None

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

    def blame(self, action: Callable[[], str] | None = None) -> Blame:
        return Blame(self, action)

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
        backend = self.backend
        with self._failing_on(inputs):
            needs_spec, is_empty = self._check(inputs)
            outputs = self._prepare(inputs, is_empty)
            if outputs is None:
                outputs = backend.predict(inputs)
            self._end(inputs, needs_spec)
            return outputs

    def begin_update(self, inputs: ArgsKwargs) -> tuple[Any, Callable[[Any], ArgsKwargs]]:
        backend = self.backend
        with self._failing_on(inputs):
            needs_spec, is_empty = self._check(inputs)
            outputs, pullback = self._prepare(inputs, is_empty), None
            weights = self._weights.refresh()  # type: ignore[union-attr]
            if self._seeds is not Seeds.generator and Seeds.generator is not None:
                self._seeds = Seeds.generator
                backend.reseed(Seeds.generator)
            if outputs is None:
                statistics = snapshot(weights)
                backend.fence()
                try:
                    outputs, pullback = backend.forward(inputs)
                except BaseException:
                    restore(self.weights, statistics)
                    raise
                if is_empty:
                    restore(self.weights, statistics, only_spoilt=True)
                if self._clean_statistics is None:
                    self._clean_statistics = statistics
            self._end(inputs, needs_spec)
        backward = Backprop(weights, inputs, outputs, pullback, self._active_scale())

        def backprop(d_outputs: Any) -> ArgsKwargs:
            backend.retain_graph = self.retain_graph
            with Blame(self, lambda: "the backward pass failed."):
                return backward(d_outputs)

        return outputs, backprop

    def _failing_on(self, inputs: ArgsKwargs) -> Blame:
        return self.blame(
            lambda: (
                f"the model failed on the input {describe(self.backend, inputs)}. "
                "Check that it takes these shapes and types."
            )
        )

    def _check(self, inputs: ArgsKwargs) -> tuple[bool, bool]:
        """Whether to record these inputs, and whether one of them is empty."""
        if not isinstance(inputs, ArgsKwargs):
            raise ShimError(f"The inputs must be an ArgsKwargs, not {type(inputs).__name__}.")
        backend = self.backend
        check_fork(backend)
        self._weights.settle()  # type: ignore[union-attr]
        backend.fence()
        needs_spec = self.input_spec is None and (self._initializing or backend.needs_example())
        return needs_spec, has_empty(backend, inputs)

    def _end(self, inputs: ArgsKwargs, needs_spec: bool) -> None:
        self.backend.fence()
        if needs_spec:
            self.input_spec = input_spec(self.backend, inputs)

    @contextlib.contextmanager
    def initializing(self) -> Iterator[None]:
        """Record the input of the passes inside, and undo what they do to a model's state."""
        statistics, self._initializing = snapshot(self.weights), True
        try:
            yield
        finally:
            self._initializing = False
            restore(self.weights, statistics)

    def _prepare(self, inputs: ArgsKwargs, is_empty: bool) -> Any | None:
        """Build the model if it is lazy. For an empty batch, give the outputs."""
        if is_empty:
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
        if (scale := self._active_scale()) is not None:
            is_overflow = scale.may_overflow  # Which is how a scale finds its size.
            scale.update(bool(refused))
            refused = [] if is_overflow else refused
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
        caller = sys._getframe(1)
        model = caller.f_locals["self"] if caller.f_code is Model._to_ops.__code__ else None
        with self.blame():
            if device_type not in ("cpu", "gpu"):
                raise ShimError(f"There is no device type {device_type!r}. Use 'cpu' or 'gpu'.")
            if self._weights is None:
                return
            if device_type == "cpu":
                return move(self.weights, None)
            try:
                # Model.to_gpu(n) passes 0 whatever n is, but makes n the current GPU.
                move(self.weights, max(device_id, 0) if model is None else devices.current_gpu())
            except ShimError:
                if model is not None:  # Or its first layers would be left on the GPU.
                    model.to_cpu()
                raise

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
            options.apply(backend, self._options)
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
