"""Subprocesses, timing and tables. No numerical library is imported, so a worker can set its thread count first."""

import multiprocessing
import os
import platform
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]


def _limit_threads(n_threads):
    if n_threads:
        os.environ.update(OMP_NUM_THREADS=str(n_threads), OPENBLAS_NUM_THREADS=str(n_threads), MKL_NUM_THREADS=str(n_threads))
        if hasattr(os, "sched_setaffinity") and n_threads == 1:  # JAX respects only the CPU affinity
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-1:])


def new_process(n_threads=None):
    """Return an executor with one worker. With ``n_threads=None``, the libraries use their default thread counts."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _limit_threads, (n_threads,))


def in_new_process(function, *args, n_threads=None):
    with new_process(n_threads) as process:
        return process.submit(function, *args).result()


def seconds_per_call(function, min_seconds=0.3, finish=lambda: None):
    """Return the mean duration of ``function`` after one warm-up call. ``finish`` synchronizes with a GPU."""
    function()
    finish()
    call_count = 0
    start = time.perf_counter()
    while time.perf_counter() - start < min_seconds:
        function()
        call_count += 1
    finish()
    return (time.perf_counter() - start) / call_count


def resident_bytes():
    return psutil.Process().memory_info().rss


def print_table(header, rows):
    """Print a Markdown table."""
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def print_machine():
    from importlib.metadata import version

    cpu_info = Path("/proc/cpuinfo")
    cpu_names = (
        [line.split(":")[1].strip() for line in cpu_info.read_text().splitlines() if "model name" in line]
        if cpu_info.exists()
        else []
    )
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "stable_baselines3", "numba", "gymnasium"))
    cpu_name = cpu_names[0] if cpu_names else platform.processor()
    print(f"{os.cpu_count()} x {cpu_name}; Python {platform.python_version()}, {versions}")
