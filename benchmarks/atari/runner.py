"""Runs the parts of a benchmark in subprocesses with timeouts, and records each as a JSON line."""

import json
import os
import pkgutil
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.harness import ROOT

ERROR_TAIL_LENGTH = 4000


class Part(NamedTuple):
    name: str
    function: str  # "module:name" of a generator that takes the options and yields dicts
    timeout: float
    is_concurrent: bool = False  # only for parts that time nothing


def run_parts(parts, options, metadata, output_path, total_timeout):
    """Run the concurrent parts together, then the others in order. Return the names of those that did not pass."""
    deadline = time.time() + total_timeout
    output_path.parent.mkdir(parents=True, exist_ok=True)
    stages = [[part for part in parts if part.is_concurrent], *([part] for part in parts if not part.is_concurrent)]
    failed_names = []
    with ThreadPoolExecutor(len(parts)) as executor:
        for stage in stages:
            for future in as_completed([executor.submit(run_part, part, options, deadline) for part in stage]):
                record = future.result() | metadata
                line = json.dumps(record)
                with output_path.open("a") as file:
                    print(line, file=file)
                print(line, flush=True)
                if record["status"] != "passed":
                    failed_names.append(record["part"])
    return failed_names


def run_part(part, options, deadline):
    """Return the part's record, which keeps the results that it yielded before any failure."""
    start = time.time()
    deadline = min(deadline, start + part.timeout)
    if deadline <= start:
        return dict(part=part.name, status="skipped", seconds=0, results=[], error="The total timeout has expired.")
    with tempfile.TemporaryDirectory() as directory:
        results_path = Path(directory, "results.jsonl")
        results_path.touch()
        log_path = Path(directory, "log.txt")
        options_json = json.dumps(options | dict(deadline=deadline, directory=directory))
        command = [sys.executable, "-u", "-X", "faulthandler", "-m", __spec__.name, part.function, options_json, results_path]
        # Concurrent parts with a PyTorch thread per core each would oversubscribe the cores.
        environment = os.environ | (dict(OMP_NUM_THREADS="1") if part.is_concurrent else {})
        with log_path.open("w") as log:
            process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
        try:
            status = "passed" if process.wait(deadline - start) == 0 else "failed"
        except subprocess.TimeoutExpired:
            kill_process_tree(process)
            status = "timeout"
        results = [json.loads(line) for line in results_path.read_text().splitlines()]
        record = dict(part=part.name, status=status, seconds=round(time.time() - start, 1), results=results)
        if status != "passed":
            record |= dict(exit_code=process.returncode, error=log_path.read_text(errors="replace")[-ERROR_TAIL_LENGTH:])
    return record


def kill_process_tree(process):
    """A surviving descendant would slow down the next part."""
    root = psutil.Process(process.pid)
    for member in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def write_results(function, options_json, results_path):
    """The subprocess's entry point."""
    with open(results_path, "a") as file:
        for result in pkgutil.resolve_name(function)(Namespace(**json.loads(options_json))):
            print(json.dumps(result), file=file, flush=True)


if __name__ == "__main__":
    write_results(*sys.argv[1:])
