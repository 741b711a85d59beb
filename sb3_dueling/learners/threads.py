"""
Threads for a step on the CPU. OpenMP's threads spin while they wait for each other, so two trainings that share the cores
can run ten times slower than one. The worker thread sleeps, and PyTorch is limited to one thread for small work.
"""

import threading
import weakref
from collections.abc import Callable
from functools import cache
from queue import SimpleQueue

import torch as th
from threadpoolctl import ThreadpoolController


def limit_to_one_thread[*Arguments, Result](function: Callable[[*Arguments], Result]) -> Callable[[*Arguments], Result]:
    """Unlike ``th.set_num_threads``, OpenMP's own limit binds only the calling thread."""

    def call_with_one_thread(*args: *Arguments) -> Result:
        th.get_num_threads()  # at its first call in a thread, PyTorch would overwrite the limit
        limits = [(runtime, runtime.get_num_threads()) for runtime in _find_openmp_runtimes()]
        try:
            for runtime, _ in limits:
                runtime.set_num_threads(1)
            return function(*args)
        finally:
            for runtime, limit in limits:
                runtime.set_num_threads(limit)

    return call_with_one_thread


@cache
def _find_openmp_runtimes() -> list:
    return ThreadpoolController().select(user_api="openmp").lib_controllers


class WorkerThread:
    """A second thread. ``ThreadPoolExecutor(1)`` does the same, but runs more Python for each job, which holds the GIL."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue = SimpleQueue()
        self.thread = threading.Thread(target=_run_jobs, args=(self._jobs,), name="sb3_dueling", daemon=True)
        self.thread.start()
        weakref.finalize(self, self._jobs.put, None)

    def run_in_parallel[Result](
        self, local_job: Callable[[], Result], worker_job: Callable[[], Result]
    ) -> tuple[Result, Result]:
        result_queue: SimpleQueue = SimpleQueue()  # a new one, so that an interrupt leaves no stale result behind
        self._jobs.put((worker_job, result_queue))
        local_result = local_job()
        worker_result = result_queue.get()
        if isinstance(worker_result, Exception):
            raise worker_result
        return local_result, worker_result


def _run_jobs(jobs: SimpleQueue) -> None:
    for function, result_queue in iter(jobs.get, None):
        try:
            result_queue.put(function())
        except Exception as error:
            result_queue.put(error)
        del function, result_queue  # they refer to the learner, which could then never be freed
