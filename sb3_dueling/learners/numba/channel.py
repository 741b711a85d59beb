"""
Passes jobs between two threads that both stay inside a kernel, and so never wait for the GIL.

It uses CPython's own locks, which exist on every platform. A thread polls for some tens of microseconds and then sleeps,
so two trainings can share the cores.
"""

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from sb3_dueling.jit import kernel, subroutine
from sb3_dueling.learners.threads import WorkerThread

STOP = 0  # the job that ends the worker's loop
POLL_COUNT = 4000
NO_CHANNEL = np.zeros(0, np.intp)
# The fields of a channel. The first two are addresses of locks, which are held while there is nothing to receive.
_JOB_LOCK, _RESULT_LOCK, _JOB, _IS_PENDING, _HAS_FAILED, _IS_STOPPED = range(6)

_allocate_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_acquire_lock: Any = types.ExternalFunction("PyThread_acquire_lock", types.intc(types.intp, types.intc))
_release_lock: Any = types.ExternalFunction("PyThread_release_lock", types.void(types.intp))


class Channel:
    """Connects the calling thread to ``worker``. Kernels get it as an array of its fields."""

    def __init__(self, worker: WorkerThread) -> None:
        self._worker = worker
        locks = _allocate_lock(), _allocate_lock()
        self._state = np.array([*locks, STOP, False, False, False], np.intp)
        for lock in locks:
            weakref.finalize(self._state, _free_lock, lock).atexit = False  # type: ignore[misc]
        _acquire_locks(self._state)
        self.is_idle = True  # it stays False after an error, which leaves the locks and the worker in an unknown state

    def run[Result](self, send_jobs: Callable[[np.ndarray], Result], serve_jobs: Callable[[np.ndarray], None]) -> Result:
        """Call ``send_jobs`` on this thread and ``serve_jobs`` on the worker. An error in either is raised."""
        assert self.is_idle
        self.is_idle = False
        channel = self._state
        channel[_IS_STOPPED] = channel[_IS_PENDING] = False

        def run_local_job() -> Result:
            result = send_jobs(channel)
            _stop_worker(channel)
            return result

        def run_worker_job() -> Any:
            try:
                serve_jobs(channel)
            except Exception:
                channel[_HAS_FAILED] = True
                finish_job(channel)
                raise

        try:
            result, _ = self._worker.run_in_parallel(run_local_job, run_worker_job)
        finally:
            _stop_worker(channel)
        self.is_idle = True
        return result


@subroutine
def _wait_for_lock(lock: int) -> None:
    for _ in range(POLL_COUNT):
        if _acquire_lock(lock, 0):
            return
    _acquire_lock(lock, 1)


@subroutine
def send_job(channel: np.ndarray, job: int) -> None:
    channel[_JOB] = job
    channel[_IS_PENDING] = True
    _release_lock(channel[_JOB_LOCK])


@subroutine
def cancel_job(channel: np.ndarray) -> bool:
    """Return whether the job was cancelled, which succeeds unless the worker has already received it."""
    channel[_IS_PENDING] = not _acquire_lock(channel[_JOB_LOCK], 0)
    return not channel[_IS_PENDING]


@subroutine
def wait_for_result(channel: np.ndarray) -> bool:
    """Return whether the job has succeeded. If not, the worker takes no further jobs."""
    _wait_for_lock(channel[_RESULT_LOCK])
    channel[_IS_PENDING] = False
    return not channel[_HAS_FAILED]


@subroutine
def receive_job(channel: np.ndarray) -> int:
    _wait_for_lock(channel[_JOB_LOCK])
    return channel[_JOB]


@kernel
def finish_job(channel: np.ndarray) -> None:
    _release_lock(channel[_RESULT_LOCK])


@kernel
def _acquire_locks(channel: np.ndarray) -> None:
    _acquire_lock(channel[_JOB_LOCK], 1)
    _acquire_lock(channel[_RESULT_LOCK], 1)


@kernel
def _stop_worker(channel: np.ndarray) -> None:
    if not channel[_IS_STOPPED]:
        channel[_IS_STOPPED] = True
        if channel[_IS_PENDING]:  # the sender has raised an error
            wait_for_result(channel)
        if not channel[_HAS_FAILED]:
            send_job(channel, STOP)
