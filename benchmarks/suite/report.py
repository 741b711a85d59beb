"""Markdown tables of results, and of the tasks themselves."""

from collections import defaultdict

import numpy as np

from benchmarks.harness import print_table

from .scoring import compute_standard_error, evaluate_controller
from .tasks import HELD_OUT, SPLITS, TASKS, UNSEEN

PEERS = ("dqn", "ppo", "ppo-normalized")


def format_task_label(name):
    return f"{name} (held out)" if name in HELD_OUT | UNSEEN else name


def select_runs(results, agent, task):
    return sorted((run for run in results if (run["agent"], run["task"]) == (agent, task)), key=lambda run: run["seed"])


def print_normalized_scores(results, agents, names, every_seed=False):
    """A summary cell is blank if the agent lacks one of its tasks, so that a row's cells cover the same tasks."""
    normalized_scores = defaultdict(list)
    seconds = defaultdict(list)
    for result in sorted(results, key=lambda result: result["seed"]):
        key = result["agent"], result["task"]
        normalized_scores[key].append(TASKS[result["task"]].normalize_score(result["score"]))
        seconds[key].append(result["cpu_seconds"])
    means = {key: np.mean(values) for key, values in normalized_scores.items()}
    peers = [agent for agent in agents if agent in PEERS]
    variants = [agent for agent in agents if agent not in PEERS] if peers else []

    def format_cell(key):
        if key not in means:
            return ""
        return f"{means[key]:.2f}" + (
            f" ({', '.join(f'{score:.2f}' for score in normalized_scores[key])})" if every_seed else ""
        )

    def format_peer_difference(agent, name):
        peer_means = [means[peer, name] for peer in peers if (peer, name) in means]
        return f"{means[agent, name] - max(peer_means):+.2f}" if peer_means and (agent, name) in means else ""

    def make_summary_row(title, task_names, format_summary):
        columns = [[(agent, name) for name in task_names] for agent in agents]
        return [
            title,
            *(format_summary(keys) if all(key in means for key in keys) else "" for keys in columns),
            *[""] * len(variants),
        ]

    def format_mean(keys):
        return f"{np.mean([means[key] for key in keys]):.2f}"

    def format_clipped_mean(keys):
        return f"{np.mean([np.clip(normalized_scores[key], 0, 1).mean() for key in keys]):.2f}"

    def format_minimum(keys):
        key = min(keys, key=means.get)
        return f"{means[key]:.2f} ({key[1]})"

    rows = [
        [
            format_task_label(name),
            *(format_cell((agent, name)) for agent in agents),
            *(format_peer_difference(agent, name) for agent in variants),
        ]
        for name in names
    ]
    for split, tasks in SPLITS.items():
        if task_names := [name for name in names if name in tasks]:
            rows.append(make_summary_row(f"**Mean, {split}** ({len(task_names)} tasks)", task_names, format_mean))
    rows += [
        # A score can lie far below the poor one, or above a threshold, and one such task would skew the unclipped mean.
        make_summary_row("**Mean, each run clipped to 0 to 1**", names, format_clipped_mean),
        make_summary_row("**Lowest**", names, format_minimum),
    ]
    if len({result.get("fingerprint") for result in results}) == 1:  # times from separate runs do not compare
        rows.append(
            make_summary_row("**CPU seconds a seed**", names, lambda keys: f"{sum(np.mean(seconds[key]) for key in keys):.0f}")
        )
    print_table(["Task", *agents, *(f"{agent} - best peer" for agent in variants)], rows)


def print_tasks(names, episodes):
    """Print each reference score next to its policy's measured score over at least ``episodes`` episodes."""

    def format_measured_score(task, policy):
        if policy is None:
            return ""
        scores = evaluate_controller(task, policy, max(episodes, task.episodes))
        return f"{scores.mean():.6g} ± {compute_standard_error(scores):.2g}"

    rows = []
    for name in names:
        task = TASKS[name]
        scores = (
            task.poor,
            format_measured_score(task, task.poor_policy),
            task.best,
            format_measured_score(task, task.best_policy),
        )
        rows.append([format_task_label(name), task.source, f"{task.steps:,}", *scores, task.basis])
    print_table(["Task", "Source", "Steps", "Poor", "Measured", "Best", "Measured", "Poor; best"], rows)


def print_scores_and_times(results, names):
    rows = []
    for name in names:
        runs = select_runs(results, "ours", name)
        scores = ", ".join(f"{run['normalized_score']:.2f}" for run in runs)
        rows.append([name, f"{runs[0]['steps']:,}", scores, f"{np.median([run['cpu_seconds'] for run in runs]):.0f}"])
    print_table(["Task", "Steps", "Normalized scores", "Median seconds"], rows)
