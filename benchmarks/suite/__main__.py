"""
Print each task's normalized score (0 is poor, 1 is best) for the defaults of DuelingDoubleDQN and of SB3's DQN and PPO.

A recorded run is repeated only if the code or a library has changed.
Tune with --split tuning and seeds below 100. It needs the `suite` dependency group.
"""

import argparse
import multiprocessing
import sys
from pathlib import Path

from benchmarks import records
from benchmarks.suite.ablation import ABLATIONS, print_ablation
from benchmarks.suite.report import PEERS, print_normalized_scores, print_tasks
from benchmarks.suite.tasks import SEEDS, SPLITS, TASKS

RESULTS_PATH = records.get_path("suite")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--agents", nargs="*", choices=["ours", *PEERS], help="default: all four, or none with --variant")
    parser.add_argument(
        "--variant",
        nargs=2,
        action="append",
        default=[],
        metavar=("LABEL", "OPTIONS"),
        help='DuelingDoubleDQN with other arguments, such as: one-step "dict(n_steps=1)"; may be repeated',
    )
    parser.add_argument("--ablation", action="store_true", help="disable one feature at a time")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, metavar="TASK", help=f"only these, of: {', '.join(TASKS)}")
    parser.add_argument("--split", choices=SPLITS, default="all")
    parser.add_argument("--seeds", nargs="+", type=int, default=list(SEEDS))
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--results", type=Path, default=RESULTS_PATH, metavar="FILE")
    parser.add_argument("--print-only", action="store_true", help="train nothing")
    parser.add_argument("--every-seed", action="store_true", help="print each seed's normalized score next to the mean")
    parser.add_argument("--check", type=int, metavar="EPISODES", help="only evaluate each task's poor and best policies")
    args = parser.parse_args()

    if args.ablation:
        args.agents = ["ours"]
        args.tasks = args.tasks or list(dict.fromkeys(name for _, tasks in ABLATIONS.values() for name in tasks))
        args.variant = [(label, options) for label, (options, _) in ABLATIONS.items()]
    else:
        args.tasks = [name for name in SPLITS[args.split] if name in (args.tasks or TASKS)]
    if not args.tasks:
        parser.error("no task in --tasks is in --split")
    if any(label in ("ours", *PEERS) for label, _ in args.variant):
        parser.error("a --variant label must differ from the --agents names")
    agents = args.agents or ([] if args.variant else ["ours", *PEERS])
    args.agents = dict.fromkeys(agents, "") | dict(args.variant)
    for result in load_results(args.results):
        if args.agents.get(result["agent"], result["options"]) != result["options"]:
            parser.error("the label {agent} is already recorded with the options {options}".format(**result))
    return args


def load_results(path):
    """Return the recorded results, except those whose task was removed or whose budget has changed."""
    results = records.load(path)
    return [result for result in results if result["task"] in TASKS and result["steps"] == TASKS[result["task"]].steps]


def run_missing(args):
    from benchmarks.suite.runs import run_job

    completed = {
        (result["agent"], result["task"], result["seed"]) for result in filter(records.is_current, load_results(args.results))
    }
    jobs = [
        (agent, options, name, seed)
        for seed in args.seeds
        for name in args.tasks
        for agent, options in args.agents.items()
        if (agent, name, seed) not in completed and (agent not in ABLATIONS or name in ABLATIONS[agent][1])
    ]
    args.results.parent.mkdir(parents=True, exist_ok=True)

    def record_results(results):
        for result in results:
            records.append(args.results, result, ("agent", "task", "seed"))
            print(
                "{agent}, {task}, seed {seed}: {normalized_score:.2f} after {cpu_seconds:.1f} s".format(**result),
                file=sys.stderr,
            )

    if args.workers == 1:
        record_results(map(run_job, jobs))
    else:
        with multiprocessing.get_context("spawn").Pool(args.workers) as pool:
            record_results(pool.imap_unordered(run_job, jobs))


if __name__ == "__main__":
    args = parse_arguments()
    if args.check:
        print_tasks(args.tasks, args.check)
    else:
        if not args.print_only:
            run_missing(args)
        results = [result for result in load_results(args.results) if result["seed"] in args.seeds]
        if args.ablation:
            print_ablation(results)
        else:
            print_normalized_scores(results, list(args.agents), args.tasks, args.every_seed)
