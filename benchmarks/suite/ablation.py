"""The defaults with one feature disabled at a time, on the tasks where it should matter most."""

from contextlib import nullcontext
from unittest.mock import patch

import numpy as np

from benchmarks.harness import print_table

from .report import select_runs

NO_NOVELTY = "no novelty seeking"
# Each label's constructor arguments and tasks.
ABLATIONS = {
    "no gap gain": ("dict(policy_kwargs=dict(gap_gain=1))", ["cartpole", "door-key", "inventory", "lava-gap"]),
    "no noise decay": ("dict(policy_kwargs=dict(noise_decay=0))", ["umbrella", "rows"]),
    "no visit counts": ("dict(exploration_round_robin=False)", ["deep-sea-14", "ladder"]),
    NO_NOVELTY: ("{}", ["deep-sea-14", "ladder"]),
    "a buffer of 1,000,000 from the start": ("dict(buffer_size=1_000_000)", ["lunar-lander"]),
    "one ε for all episodes": ("dict(exploration_per_episode=False)", ["deep-sea-14"]),
    "no reward scale": ("dict(scale_rewards=False)", ["large-penalty"]),
    "raw inputs": ("dict(policy_kwargs=dict(standardize_inputs=False))", ["unix-time"]),
    "Huber loss": ("dict(loss='huber')", ["gamble"]),
    "uncut traces": ("dict(cut_traces=False)", ["ladder"]),
    "uniform replay": ("dict(prioritized_replay=False)", ["deep-sea-14"]),
}


def patch_agent(label):
    """Novelty seeking has no setting, so its ablation replaces the random number that enables it in an episode."""
    if label != NO_NOVELTY:
        return nullcontext()
    from sb3_dueling.collection import exploration

    explore = exploration._explore

    def explore_without_novelty(actions, epsilon, per_episode, masks, states, uniforms, *others):
        uniforms[..., exploration._NOVELTY] = 1
        explore(actions, epsilon, per_episode, masks, states, uniforms, *others)

    return patch.object(exploration, "_explore", explore_without_novelty)


def print_ablation(results):
    def format_scores(agent, task):
        scores = [run["normalized_score"] for run in select_runs(results, agent, task)]
        return f"{np.mean(scores):.2f} ({', '.join(f'{score:.2f}' for score in scores)})" if scores else ""

    rows = [
        [label, task, format_scores("ours", task), format_scores(label, task)]
        for label, (_, tasks) in ABLATIONS.items()
        for task in tasks
    ]
    print_table(["Change", "Task", "Defaults", "With the change"], rows)
