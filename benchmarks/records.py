"""Raw results in benchmarks/data/, as JSON Lines. A run is repeated only if the code or a library has changed."""

import hashlib
import json
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

from benchmarks.harness import ROOT, print_table

DATA = Path(__file__).parent / "data"
LIBRARIES = ("stable-baselines3", "torch", "numpy", "numba", "gymnasium")
accepts_outdated = False  # set by the report, which trains nothing


@cache
def compute_fingerprint(include_versions=True):
    """Hash the package's source, its recipes, and the versions of Python and the libraries."""
    versions = [sys.version_info[:2], *map(metadata.version, LIBRARIES)] if include_versions else []
    digest = hashlib.sha256(repr(versions).encode())
    for path in sorted([*(ROOT / "sb3_dueling").rglob("*.py"), *(ROOT / "hyperparams").glob("*.yml")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def is_current(result):
    return accepts_outdated or result.get("fingerprint") in (compute_fingerprint(), compute_fingerprint(False))


def get_path(name):
    return name if isinstance(name, Path) else DATA / f"{name}.jsonl"


def load(name):
    """``name`` is a path, or the stem of a file in ``DATA``."""
    path = get_path(name)
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def append(name, result, key_names):
    """Record ``result``, and delete the outdated results that have the same values for ``key_names``."""
    key = {key_name: result[key_name] for key_name in key_names}
    results = [each for each in load(name) if is_current(each) or not key.items() <= each.items()]
    results.append(result | dict(fingerprint=compute_fingerprint()))
    get_path(name).write_text("".join(f"{json.dumps(each)}\n" for each in results))


def record_table(header, rows):
    """Print a table of timings, and record it, replacing any table with the same header."""
    rows = list(rows)
    print_table(header, rows)
    other_tables = [table for table in load("timings") if table["header"] != header]
    (DATA / "timings.jsonl").write_text(
        "".join(
            f"{json.dumps(table)}\n"
            for table in (*other_tables, dict(header=header, rows=rows, fingerprint=compute_fingerprint()))
        )
    )


def measured(name, run, **job):
    """Return the current result for ``job``. If there is none, call ``run(**job)`` and record its result."""
    for result in load(name):
        if job.items() <= result.items() and is_current(result):
            return result
    result = job | run(**job)
    append(name, result, job)
    return result
