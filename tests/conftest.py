import gc
import os

import pytest
import torch as th
from threadpoolctl import threadpool_limits

# The test networks are small, and idle threads slow down a busy machine.
th.set_num_threads(1)
threadpool_limits(1, "blas")
os.environ["OMP_NUM_THREADS"] = "1"  # for subprocesses


def pytest_collection_finish():
    gc.freeze()  # otherwise each collection scans the millions of objects that the imports have created


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not th.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def hide_gpu(request, monkeypatch):
    """Unmarked tests expect ``device="auto"`` to mean the CPU, on any machine."""
    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setattr(th.cuda, "is_available", lambda: False)


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.setattr("sb3_dueling.learners.selection._count_numba_threads", lambda *_: 2)
    monkeypatch.setattr("sb3_dueling.learners.numba.learner.MIN_PARALLEL_ADAM_WEIGHTS", 1000)  # so some networks exceed it
