"""onnxruntime's sessions: their device, their threads, and what a fork does to them."""

import ctypes
import os
import threading
from typing import Any
from weakref import WeakSet

import onnxruntime

from thinc_shims.errors import ShimError
from thinc_shims.interrupts import guarded
from thinc_shims.optimizers import threads

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def has_gpu_provider() -> bool:
    return _CUDA in onnxruntime.get_available_providers()


class Session:
    """One graph on one device. Any number of threads may run it at once."""

    def __init__(self, graph: bytes, gpu_id: int | None) -> None:
        self._graph, self._gpu_id = graph, gpu_id
        self._lock = threading.Lock()
        self._session = self._open(threads.limit())
        _sessions.add(self)

    def _open(self, thread_count: int) -> Any:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Errors are raised as well.
        options.intra_op_num_threads = thread_count
        options.add_session_config_entry("session.load_model_format", "ONNX")
        # Between two runs the cores belong to the other layers.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if self._gpu_id is None:
            return onnxruntime.InferenceSession(self._graph, options, [_CPU])
        if not has_gpu_provider():
            raise ShimError("This onnxruntime has no CUDA. Install onnxruntime-gpu in its place.")
        providers = [(_CUDA, {"device_id": self._gpu_id}), _CPU]
        session = onnxruntime.InferenceSession(self._graph, options, providers)
        if _CUDA not in session.get_providers():  # It falls back to the CPU by itself.
            raise ShimError(f"onnxruntime can't start CUDA on GPU {self._gpu_id}.")
        session.disable_fallback()
        return session

    def run(self, feed: dict[str, Any]) -> list[Any]:
        with guarded(), self._lock:
            if self._session is None:  # Workers that were forked share the cores.
                self._session = self._open(1)
        return self._session.run(None, feed)

    def abandon(self) -> None:
        """Give up the parent's session in a forked child, which has none of its threads."""
        # It must never be freed, because that would wait for those threads to end.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._session))
        self._session, self._lock = None, threading.Lock()


_sessions: WeakSet[Session] = WeakSet()


def _after_fork() -> None:
    for session in _sessions:
        session.abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
