"""The one shim, which gives the model of any backend Thinc's life cycle."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

from thinc.shims import Shim
from thinc.types import ArgsKwargs

from thinc_shims import _thinc, devices
from thinc_shims.arrays import Array, all_finite
from thinc_shims.backend.contract import Backend
from thinc_shims.backend.effects import Snapshot, restore, restore_if_spoiled, undone
from thinc_shims.backend.lookup import backend_for, backend_in_place, framework_of, internals_of
from thinc_shims.backend.tensors import describe_tensors, input_spec
from thinc_shims.errors import LoadError, ShimError
from thinc_shims.framework import passes_through
from thinc_shims.interrupts import guarded, interruptible, uninterrupted
from thinc_shims.optimizers.step import refuse_optimizer
from thinc_shims.optimizers.table import Key
from thinc_shims.rng import Seeds
from thinc_shims.storage import container

from . import loading, options, serialization
from .backprop import Backprop
from .building import build, empty_outputs, has_empty
from .error_context import ErrorContext, blame
from .loss_scale import LossScale
from .serialization import SavedShim, read_bytes, read_file
from .settings import Settings
from .slots import KeyId, Slot
from .step import step_weights
from .turns import Turn
from .weights import PARAMETERS, Weights, follow_thinc, move, move_or_warn

EVALUATING = ContextVar("evaluating", default=False)
"""Whether a host is in inference mode and needs gradients. The host sets it.

Thinc's layers pass on only `is_train`, so this is how the mode gets from the host to the shim.
"""

BEFORE_TRAINING_PASS: ContextVar[Callable[[Weights], None] | None] = ContextVar(
    "before_training_pass", default=None
)
"""What a host calls once a model's random state is ready for a pass, to note or to rewind it."""

WHEN_FILLED: "WeakKeyDictionary[FrameworkShim, Callable[[], None]]" = WeakKeyDictionary()
"""For an empty slot, what to call once it holds a model."""

_INSIDE_USE_PARAMS = (
    "it was loaded inside use_params, whose end brings the old weights back. "
    "Load before or after that block."
)


def _backward_failed() -> str:
    return "the backward pass failed."


def _check_statistics(weights: Weights) -> devices.Download:
    return devices.Download(all_finite(list(weights.copy_statistics().values())))


class FrameworkShim(Shim):
    """A shim that holds a model, or with None an empty slot that `from_bytes` fills."""

    retain_graph = False
    """Whether a backprop may be called more than once. Its gradients then add."""

    strict = True
    """Whether loading refuses data that has more or fewer tensors than the model."""

    skipped: tuple[str, ...] = ()
    """The paths that the last load left out."""

    _loss_scale: LossScale | None = None

    layer_name = "shim"
    input_spec: Any = None
    id: KeyId

    _serialize_model: Callable[[Any], bytes] | None = None
    _deserialize_model: Callable[[Any, bytes, Any], Any] | None = None
    _options: Mapping[str, Any] = {}
    _trusts_saved_code = False
    _initializing = False
    _weights: Weights | None = None
    _clean_statistics: Snapshot | None = None
    _destination: tuple[devices.Device] | None = None  # Where an empty slot was moved to.

    def __init__(self, model: Any, config: Any = None, optimizer: Any = None) -> None:
        super().__init__(None, config, optimizer)
        self.id = KeyId.new()
        self._seeds = Seeds.generator
        self._settings = Settings()
        self._model = model

    # The wrapped model

    @property
    def module(self) -> Any:
        """The wrapped object, which holds the weights. It is None in an empty slot."""
        if self._weights is None:
            return None
        self._weights.flush()
        return self._weights.backend.module

    @property
    def _model(self) -> Any:
        """The name under which code that was written for Thinc's shims finds the module."""
        return self.module

    @_model.setter
    def _model(self, module: Any) -> None:
        with guarded():
            self._hold(None if module is None else self._adopt(module))

    def _hold(self, weights: Weights | None) -> None:
        self._weights = weights
        if weights is not None:
            self._destination = None
            if self in WHEN_FILLED:
                WHEN_FILLED.pop(self)()

    def _new_backend(self, module: Any) -> Backend:
        return backend_for(module)(module)

    def _adopt(self, module: Any) -> Weights:
        """Prepare a model for this shim: its backend, options, device and gradients."""
        backend = self._new_backend(module)
        weights = Weights(backend, self.id, self._settings)
        weights.runtime.check_fork(backend)
        options.apply_options(backend, self._options)
        if self._destination is None:
            follow_thinc(backend)
        else:
            move_or_warn(backend, *self._destination)
        for slot in weights.refresh().of_kind(*PARAMETERS):
            if slot.key[0] is self.id:
                weights.set_gradient(slot, None)  # Training outside Thinc may have left one.
        return weights

    def _configure(self, mixed_precision: Any, grad_scaler: Any, **others: Any) -> None:
        self._options = options.checked_options(mixed_precision=mixed_precision, **others)
        if grad_scaler is not None:
            self._loss_scale = LossScale.like(grad_scaler)
        elif mixed_precision and mixed_precision != "bfloat16":
            self._loss_scale = LossScale()
        if self._weights is not None:
            options.apply_options(self.backend, self._options)

    @property
    def weights(self) -> Weights:
        """The model's variables as they are now."""
        with guarded():
            return self._checked_weights().refresh()

    def _checked_weights(self) -> Weights:
        weights = self._weights or self._refuse_empty()
        weights.runtime.check_fork(weights.backend)
        return weights

    def _turn(self) -> contextlib.AbstractContextManager[None]:
        """Keep other threads from the model inside the block, if there is a model."""
        return contextlib.nullcontext() if self._weights is None else Turn(self._weights)

    @property
    def backend(self) -> Backend:
        return (self._weights or self._refuse_empty()).backend

    def _refuse_empty(self) -> NoReturn:
        raise ShimError(
            f"{self.label}: there is no model yet. Fill the slot with from_bytes or from_disk."
        )

    @property
    def label(self) -> str:
        inside = "empty" if self._weights is None else type(self.backend.module).__name__
        return f"Layer {self.layer_name!r} ({inside})"

    def blame(self, action: Callable[[], str] | None = None) -> ErrorContext:
        """Return a context in which errors get this layer's name."""
        return ErrorContext(self, action)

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

    def no_backprop(self, _gradient: Any, _share: float = 1.0) -> Any:
        raise ShimError(
            f"{self.label}: the forward pass ran with is_train=False and kept no graph. "
            "Use begin_update to get gradients."
        )

    def predict(self, inputs: ArgsKwargs) -> Any:
        weights = self._checked_weights()
        is_lazy = weights.backend.is_lazy()
        try:
            with guarded(), Turn(weights, not is_lazy):
                needs_spec, outputs = self._prepare(weights, inputs, is_lazy)
                if outputs is None:
                    outputs = weights.backend.predict(inputs)
                if needs_spec or weights.needs_fence:
                    self._end(inputs, needs_spec)
                return outputs
        except Exception as error:
            blame(self, error, functools.partial(self._failure, inputs))
            raise

    def begin_update(self, inputs: ArgsKwargs) -> tuple[Any, Callable[..., ArgsKwargs]]:
        weights = self._checked_weights()
        try:
            with guarded(), Turn(weights):
                outputs, backward = self._record(weights, inputs)
        except Exception as error:
            blame(self, error, functools.partial(self._failure, inputs))
            raise

        def backprop(d_outputs: Any, share: float = 1.0) -> ArgsKwargs:
            try:
                with uninterrupted(), Turn(self._weights or backward.weights):
                    return backward(d_outputs, self.retain_graph, share)
            except Exception as error:
                blame(self, error, _backward_failed)
                raise

        return outputs, backprop

    def _record(self, weights: Weights, inputs: ArgsKwargs) -> tuple[Any, Backprop]:
        backend, internals, pullback = weights.backend, weights.internals, None
        needs_spec, outputs = self._prepare(weights, inputs, backend.is_lazy())
        weights.refresh().is_in_step = True
        internals.is_checked = True
        if weights.settings.has_groups:
            internals.ask_for_rows([x.handle for x, y in weights.groups().items() if y.sparse])
        if self._seeds is not Seeds.generator and Seeds.generator is not None:
            self._seeds = Seeds.generator
            backend.reseed(Seeds.generator)
        if (notify := BEFORE_TRAINING_PASS.get()) is not None:
            notify(weights)
        if outputs is None:
            statistics = weights.copy_statistics() if weights.statistics else {}
            if weights.needs_fence:
                internals.hand_over()
            while pullback is None:
                try:
                    outputs, pullback = internals.vjp(inputs, not EVALUATING.get())
                except BaseException as error:
                    internals.is_checked = False
                    restore(self.weights.backend, statistics)
                    if not internals.adapts_to(error):
                        raise
            if statistics and has_empty(backend, inputs):
                restore_if_spoiled(self.weights.backend, statistics)
            if self._clean_statistics is None:
                self._clean_statistics = statistics
        if needs_spec or weights.needs_fence:
            self._end(inputs, needs_spec)
        scale = self._loss_scale and active_loss_scale(self)
        return outputs, Backprop(weights, inputs, outputs, pullback, scale)

    def _failure(self, inputs: ArgsKwargs) -> str:
        return (
            f"the model failed on the input {describe_tensors(self.backend, inputs)}. "
            "Check that it takes these shapes and types."
        )

    def _prepare(self, weights: Weights, inputs: ArgsKwargs, is_lazy: bool) -> tuple[bool, Any]:
        """Build a lazy model. Tell whether to record the inputs, and an empty batch's outputs."""
        if not isinstance(inputs, ArgsKwargs):
            raise ShimError(f"The inputs must be an ArgsKwargs, not {type(inputs).__name__}.")
        backend = weights.backend
        if weights.follow_host is not None or weights.deferred:
            weights.flush()
        if weights.needs_fence:
            weights.internals.hand_over()
        needs_spec = False
        if self.input_spec is None and (self._initializing or weights.may_need_example):
            weights.may_need_example = backend.needs_example()
            needs_spec = self._initializing or weights.may_need_example
        if (is_empty := has_empty(backend, inputs)) or is_lazy:
            weights.internals.is_checked = False
            if is_empty:
                return needs_spec, empty_outputs(self.weights.backend, inputs)
            build(backend, inputs)
        return needs_spec, None

    def _end(self, inputs: ArgsKwargs, needs_spec: bool) -> None:
        held_weights(self).internals.hand_over()
        if needs_spec:
            self.input_spec = input_spec(self.backend, inputs)

    @contextlib.contextmanager
    def initializing(self) -> Iterator[None]:
        """Record the input of the passes inside, and undo what they do to a model's state."""
        with guarded(), undone(self.weights.backend), self.weights.internals.on_trial():
            self._initializing = True
            try:
                yield
            finally:
                self._initializing = False

    # Training

    def set_dropout(self, rate: float, inputs: ArgsKwargs) -> None:
        """Set the rate of all dropout in the model.

        `inputs` builds a lazy model, some of whose dropout layers may not exist yet.
        """
        if self.backend.is_lazy():
            self.predict(inputs)
        with guarded(), Turn(self._checked_weights()):
            self.backend.set_dropout(rate)

    def finish_update(self, optimizer: Callable[..., Any]) -> None:
        if not callable(optimizer):
            refuse_optimizer(optimizer)
        if self._weights is None or self._settings.stop_gradient:
            return
        weights = self._checked_weights()
        with uninterrupted(), Turn(weights):
            statistics, non_finite = self._clean_statistics, []
            try:
                weights.refresh()
                # On a GPU this answer arrives with that of the step, and needs no wait of its own.
                is_sound = _check_statistics(weights) if statistics else None
                refused = step_weights(weights, optimizer)
            except ShimError as error:
                blame(self, error)
                raise
            if (scale := self._loss_scale and active_loss_scale(self)) is not None:
                is_overflow = scale.may_overflow  # Overflowing is how a scale finds its size.
                scale.update(bool(refused))
                refused = [] if is_overflow else refused
            self._clean_statistics = None
            if statistics and is_sound and not is_sound.read():
                non_finite = restore_if_spoiled(weights.backend, statistics)
        if refused or non_finite:
            what = (
                f"skipped a step, because the gradient of {refused[0]!r}"
                if refused
                else f"put its statistics back, because {non_finite[0]!r}"
            )
            warnings.warn(
                f"{self.label}: {what} holds a NaN or an infinity. "
                "Check the inputs, the loss and the learning rate.",
                RuntimeWarning,
                stacklevel=3,
            )

    @contextlib.contextmanager
    def use_params(self, params: Mapping[Key, Array] | None) -> Iterator[None]:
        if not params or self._weights is None:
            yield
            return
        weights = self.weights
        own: dict[Slot, Array] = {}

        def swap_back() -> None:
            if own:
                with uninterrupted(), Turn(weights):
                    weights.swap_back(own)

        try:
            try:
                with uninterrupted(), ErrorContext(self), Turn(weights):
                    weights.swap_in(params, own)
                yield
            finally:
                swap_back()
        except KeyboardInterrupt:  # It may have come before `swap_back` could hold it back.
            swap_back()
            raise

    def to_device(self, device_type: str, device_id: int = 0) -> None:
        with uninterrupted(), ErrorContext(self), self._turn():
            if device_type not in ("cpu", "gpu"):
                raise ShimError(f"There is no device type {device_type!r}. Use 'cpu' or 'gpu'.")
            model = _thinc.moving_model(self) if device_type == "gpu" else None
            gpu_id = None if device_type == "cpu" else max(device_id, 0)
            if model is not None:  # Model.to_gpu(n) passes 0 whatever n is, but makes n current.
                gpu_id = devices.current_gpu()
            if self._weights is None:
                self._destination = (gpu_id,)
                return
            try:
                move(self.weights, gpu_id)
            except ShimError:
                if model is not None:  # Otherwise its first layers would be left on the GPU.
                    model.to_cpu()
                raise

    # Copies

    def copy(self) -> "FrameworkShim":
        # Model.copy copies each shim alone. To keep weights that two shims share shared, the
        # copies need one memo, and the only thing that spans them is Thinc's own.
        memo = _thinc.copy_memo(self).setdefault(FrameworkShim, {})
        key_ids: list[int] = [self.id]
        if self._weights is not None:
            key_ids += [slot.key[0] for slot in self.weights.slots]
        for key_id in key_ids:
            if isinstance(key_id, KeyId) and id(key_id) not in memo:
                memo[id(key_id)] = KeyId.new()
        with guarded(), self._turn():
            copied = copy.deepcopy(self, memo)
        if copied._weights is not None:
            copied.backend.reseed(Seeds.fresh())  # Otherwise clones would drop the same units.
        return copied

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_seeds": None, "_clean_statistics": None}
        if self._weights is not None:
            state["_weights"] = (self.backend, self.weights.training_state())
            state["_destination"] = (self.backend.gpu_id,)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_settings": Settings(), **state}, _seeds=Seeds.generator)
        self.id.reserve()
        if state.get("_weights") is not None:
            backend, progress = state["_weights"]
            options.apply_options(backend, self._options)
            destination, self._destination = self._destination, None
            # Most frameworks put a copy on their default device, wherever the original is.
            if destination not in (None, (backend.gpu_id,)):
                move_or_warn(backend, *destination)
            self._weights = Weights(backend, self.id, self._settings)
            self.weights.resume(progress)

    # Saving

    def to_bytes(self) -> bytes:
        with guarded(), ErrorContext(self), self._turn():
            contents = self._contents()
            return container.dumps(*contents, version=serialization.version_of(contents[1]))

    def to_disk(self, path: str | Path) -> None:
        with guarded(), ErrorContext(self), self._turn():
            contents = self._contents()
            with interruptible():
                container.dump(path, *contents, version=serialization.version_of(contents[1]))

    def _contents(self) -> serialization.ContainerContents:
        weights = None if self._weights is None else self.weights
        return serialization.contents(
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
        with ErrorContext(self):
            try:
                yield
            except (ShimError, OSError):
                raise
            except Exception as error:
                if passes_through(error):
                    raise
                raise LoadError(f"Can't load the data: {type(error).__name__}: {error}") from error

    def _load(self, saved: SavedShim, strict: bool | None) -> None:
        with uninterrupted(), self._turn():
            weights = None if self._weights is None else self.weights
            loaded = self._load_into(weights, saved, self.strict if strict is None else strict)
            self._hold(loaded.weights)
            self.skipped = loaded.skipped
            self.cfg, self._clean_statistics = saved.config, None
            kept_spec = self.input_spec if loaded.weights is weights else None
            self.input_spec = saved.inputs or kept_spec
            if loaded.weights is not None:
                loaded.weights.flush()  # A host takes the new values over.
                loaded.weights.compact()
        is_swapped = weights is not None and weights is loaded.weights and weights.swaps > 0
        for note in [*loaded.notes, *[_INSIDE_USE_PARAMS] * is_swapped]:
            warnings.warn(f"{self.label}: {note}", stacklevel=3)

    def _load_into(
        self, weights: Weights | None, saved: SavedShim, strict: bool
    ) -> loading.LoadResult:
        return loading.load(
            saved, weights, self._adopt, strict=strict, trusts_code=self._trusts_saved_code
        )


# The rest of the package uses these. They aren't methods, so users see no more of them on a shim.


def shim_for(
    module: Any, mixed_precision: Any = False, grad_scaler: Any = None, **others: Any
) -> FrameworkShim:
    """Make the shim that the model's framework has, or for None an empty slot."""
    cls = None if module is None else framework_of(backend_for(module)).shim_class
    shim = (cls or FrameworkShim)(module)
    shim._configure(mixed_precision, grad_scaler, **others)
    return shim


def shim_in_place(
    module: Any, key_id: Any = None, settings: Settings | None = None
) -> FrameworkShim:
    """Make a shim that leaves the model on its device, and with the gradients that it has."""
    shim = FrameworkShim(None)
    shim._settings = settings or shim._settings
    shim._weights = Weights(backend_in_place(module), key_id or shim.id, shim._settings)
    return shim


def fill(shim: FrameworkShim, module: Any) -> None:
    """Put a model into an empty slot."""
    shim._model = module


def outline_of(shim: FrameworkShim) -> bytes | None:
    """Return what `fill_from_outline` needs, or None if the model can't fill an empty slot."""
    with guarded(), ErrorContext(shim), shim._turn():
        if shim._serialize_model is not None:
            return None
        return serialization.outline(shim.weights, shim.cfg, shim.input_spec)


def fill_from_outline(shim: FrameworkShim, outline: bytes) -> None:
    """Put a new, untrained model into an empty slot."""
    with shim._loading():
        shim._load(serialization.read_outline(outline), strict=True)


def options_of(shim: FrameworkShim) -> dict[str, Any]:
    """Return those options of `wrap` that bear on what the model computes."""
    return {**shim._options, "stop_gradient": shim._settings.stop_gradient}


def held_weights(shim: FrameworkShim) -> Weights:
    """Return the model's variables as they were last listed. An empty slot is refused."""
    return shim._weights or shim._refuse_empty()


def is_filled(shim: FrameworkShim) -> bool:
    """Tell whether the shim holds a model, and is no empty slot."""
    return shim._weights is not None


def settings_of(shim: FrameworkShim) -> Settings:
    """Return the settings of the shim's weights, which an empty slot has too."""
    return shim._settings


def is_initializing(shim: FrameworkShim) -> bool:
    return shim._initializing


def active_loss_scale(shim: FrameworkShim) -> LossScale | None:
    """Return the shim's loss scale, unless the model runs in a type that needs none."""
    scale = shim._loss_scale
    return scale if scale and internals_of(shim.backend).scales_loss() else None


def copy_loss_scale(source: FrameworkShim, target: FrameworkShim) -> None:
    target._loss_scale = copy.copy(source._loss_scale)
