"""
Everything that needs a GPU, in under nine minutes. Each part appends one JSON line to --output when it ends.

    python -m benchmarks.atari.gpu                                                 # every part
    python -m benchmarks.atari.gpu tests throughput                                # parts, or groups of parts
    python -m benchmarks.atari.gpu scores --game ALE/Breakout-v5 --steps 5000000 -params gamma:0.997
    python -m benchmarks.atari.gpu --device cpu --tiny --output rehearsal.jsonl    # a rehearsal without a GPU
"""

import argparse
import os
import sys
from pathlib import Path

import torch as th

from benchmarks.atari.runner import Part, run_parts
from benchmarks.records import DATA, compute_fingerprint

DEFAULT_STEPS = 700_000
DEFAULT_TOTAL_TIMEOUT = 525
MIN_STEPS_PER_SECOND = 5000  # timeouts allow for training at this rate
GROUPS = dict(everyday=["zoo", "api"], throughput=["emulators", "nature", "recipe", "sb3", "limit"])


def list_parts(steps=DEFAULT_STEPS):
    return [
        Part("tests", "benchmarks.atari.cuda_tests:run_cuda_tests", 150, is_concurrent=True),
        Part("zoo", "benchmarks.atari.everyday_calls:check_zoo_commands", 150, is_concurrent=True),
        Part("api", "benchmarks.atari.everyday_calls:check_api_calls", 150, is_concurrent=True),
        Part("emulators", "benchmarks.atari.throughput:measure_emulators", 60),
        Part("nature", "benchmarks.atari.throughput:measure_nature_network", 60),
        Part("recipe", "benchmarks.atari.throughput:measure_recipe", 90),
        Part("sb3", "benchmarks.atari.throughput:compare_with_sb3", 90),
        Part("limit", "benchmarks.atari.throughput_limit:measure_throughput_limit", 60),
        Part("scores", "benchmarks.atari.scores:measure_scores", 180 + steps / MIN_STEPS_PER_SECOND),
    ]


def parse_arguments(arguments=None):
    names = [part.name for part in list_parts()]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {names}, or a group of {GROUPS}; default: all")
    parser.add_argument("--output", default=str(DATA / "gpu.jsonl"))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="use sizes that only exercise the code")
    parser.add_argument(
        "--total-timeout", type=float, help=f"seconds; default: {DEFAULT_TOTAL_TIMEOUT}, more for more --steps"
    )
    parser.add_argument("--game", default="PongNoFrameskip-v4", help="for scores")
    parser.add_argument("--steps", type=int, default=DEFAULT_STEPS, help="for scores")
    parser.add_argument("--seed", type=int, default=0, help="for scores")
    parser.add_argument("--evaluation-timeout", type=float, default=30, help="seconds, for scores")
    parser.add_argument("-params", nargs="+", default=[], metavar="NAME:VALUE", help="recipe overrides, as in the zoo")
    options = parser.parse_args(arguments)
    options.parts = [name for selected in options.parts or names for name in GROUPS.get(selected, [selected])]
    if unknown := sorted(set(options.parts) - set(names)):
        parser.error(f"unknown parts {unknown}: choose from {[*names, *GROUPS]}")
    if options.device == "cuda" and not th.cuda.is_available():
        parser.error("there is no CUDA device: rehearse with --device cpu --tiny")
    if options.total_timeout is None:
        options.total_timeout = DEFAULT_TOTAL_TIMEOUT + max(0, options.steps - DEFAULT_STEPS) / MIN_STEPS_PER_SECOND
    return options


def main(arguments=None):
    options = parse_arguments(arguments)
    metadata = dict(
        gpu=th.cuda.get_device_name() if options.device == "cuda" else None,
        torch=th.__version__,
        core_count=len(os.sched_getaffinity(0)),
        tiny=options.tiny,
        params=options.params,
        fingerprint=compute_fingerprint(include_versions=False),  # the host that writes the report has other versions
    )
    parts = [part for part in list_parts(options.steps) if part.name in options.parts]
    failed_names = run_parts(parts, vars(options), metadata, Path(options.output), options.total_timeout)
    if failed_names:
        sys.exit(f"Failed parts: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
