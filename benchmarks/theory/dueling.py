"""The dueling head against a plain network of equal size, and what V learns under each way to center the advantages."""

from itertools import product
from typing import NamedTuple

import numpy as np
import torch as th

from benchmarks import figures
from benchmarks.harness import print_table
from benchmarks.records import measured
from benchmarks.theory.overestimation import (
    EVALUATION_INTERVAL,
    make_offline_model,
    make_ring_transitions,
    record_learning_curve,
)

SEEDS = range(100, 110)
ACTION_COUNTS = (5, 10, 20)
TRUNK_WIDTH = 50
STREAM_WIDTH = 25
CENTERING_MODES = ("mean", "max", "sum")
CENTERING_UPDATES = 2000


class Task(NamedTuple):
    transitions: list  # each action in each state, once and in order
    gamma: float
    updates: int


def make_ring_task(n_actions, seed, n_states=50):
    """Each state has its own reward for all actions. One of the first four actions has a bonus of 0.2."""
    rng = np.random.default_rng(seed)
    rewards = rng.normal(size=(n_states, 1)).repeat(n_actions, 1)
    rewards[np.arange(n_states), rng.integers(4, size=n_states)] += 0.2
    return Task(make_ring_transitions(rewards[:, :, None]), gamma=0.5, updates=1000)


def make_corridor_task(n_actions, seed):
    """Up, right and up again, to the only reward. Four actions move, unless there is a wall; the others do nothing."""
    *cells, goal = [(0, y) for y in range(5)] + [(x, 4) for x in range(1, 11)] + [(10, y) for y in range(5, 11)]
    moves = [(0, 1), (0, -1), (-1, 0), (1, 0)] + [(0, 0)] * (n_actions - 4)
    transitions = []
    for state, (x, y) in enumerate(cells):
        for action, (dx, dy) in enumerate(moves):
            cell = (x + dx, y + dy)
            next_state = cells.index(cell) if cell in cells else state
            transitions.append((state, action, float(cell == goal), next_state, cell == goal))
    return Task(transitions, gamma=0.9, updates=3000)


def compute_true_q_values(task):
    """Return Q* by value iteration, with shape (states, actions)."""
    states, _, rewards, next_states, dones = map(np.array, zip(*task.transitions, strict=True))
    q_values = rewards.reshape(states.max() + 1, -1)
    for _ in range(200):
        q_values = (rewards + task.gamma * ~dones * q_values.max(1)[next_states]).reshape(q_values.shape)
    return q_values


def compute_plain_width(n_actions):
    """Return the narrowest second layer that gives a plain network as many parameters as the two streams have."""
    stream_parameter_count = 2 * (TRUNK_WIDTH + 1) * STREAM_WIDTH + (STREAM_WIDTH + 1) * (1 + n_actions)
    return int(np.ceil((stream_parameter_count - n_actions) / (TRUNK_WIDTH + 1 + n_actions)))


def make_model(task, dueling, seed):
    width = STREAM_WIDTH if dueling else compute_plain_width(compute_true_q_values(task).shape[1])
    network = dict(dueling=dueling, net_arch=[TRUNK_WIDTH], stream_arch=[width])
    return make_offline_model(task.transitions, seed, network, gamma=task.gamma, learning_rate=1e-3, tau=0.02)


def compute_errors(task, dueling, seed, updates=None):
    """Return RMS errors during training, in three rows: of Q, of V from max Q*, and of V from the mean of Q*."""
    true_q_values = compute_true_q_values(task)

    def measure(model):
        values, advantages = model.value_and_advantages(np.arange(len(true_q_values)))
        residuals = (
            values + advantages - true_q_values,
            values[:, 0] - true_q_values.max(1),
            values[:, 0] - true_q_values.mean(1),
        )
        return [np.sqrt(np.square(residual).mean()) for residual in residuals]

    return record_learning_curve(make_model(task, dueling, seed), updates or task.updates, measure).T


def plot_errors(ax, title, runs, label):
    figures.plot_mean(ax, EVALUATION_INTERVAL * np.arange(1, runs.shape[1] + 1), runs, label)
    ax.set(title=title, xlabel="Updates", ylabel="RMS error")


TASKS = {"Ring": make_ring_task, "Corridor": make_corridor_task}


def load_results(task, n_actions, dueling, updates=None):
    """Return the errors, with shape (3, seeds, points)."""

    def run(task, n_actions, dueling, updates, seed):
        return dict(errors=compute_errors(TASKS[task](n_actions, seed), dueling, seed, updates).round(4).tolist())

    job = dict(task=task, n_actions=n_actions, dueling=dueling, updates=updates)
    return np.stack([measured("theory", run, **job, seed=seed)["errors"] for seed in SEEDS], 1)


def print_tables():
    rows = []
    for task, n_actions in product(TASKS, ACTION_COUNTS):
        dueling, plain = (load_results(task, n_actions, head)[0] for head in ("mean", False))
        columns = dueling.mean(1), plain.mean(1), (plain - dueling).mean(1), (plain - dueling)[:, -1]
        rows.append([task, n_actions, *(figures.format_mean_and_interval(column, 3) for column in columns)])
    print_table(["Task", "Actions", "Dueling", "Plain", "Plain - dueling", "Final difference"], rows)
    rows = [
        [
            f'`"{mode}"`',
            *(figures.format_mean_and_interval(runs[:, -1], 3) for runs in load_results("Ring", 5, mode, CENTERING_UPDATES)),
        ]
        for mode in CENTERING_MODES
    ]
    print_table(["`dueling`", "Q", "V against the maximum of Q", "V against the mean of Q"], rows)


def draw():
    figure, axes = figures.create_figure(3, 3, sharey="row")
    for ax, (task, n_actions) in zip(axes[:2].flat, product(TASKS, ACTION_COUNTS), strict=True):
        for label, head in (("dueling", "mean"), ("plain", False)):
            plot_errors(ax, f"{task}, {n_actions} actions: Q", load_results(task, n_actions, head)[0], label)
    for error_index, (ax, title) in enumerate(zip(axes[2], ("Q", "V against max Q*", "V against mean Q*"), strict=True)):
        ax.set_prop_cycle(color=[figures.COLORS[0], *figures.COLORS[2:]])  # the second is the plain network's
        for mode in CENTERING_MODES:
            runs = load_results("Ring", 5, mode, CENTERING_UPDATES)[error_index]
            plot_errors(ax, f"Centering, 5 actions: {title}", runs, f'dueling="{mode}"')
    for ax in axes[:, 0]:
        ax.set_ylim(bottom=0)
        ax.legend()
    figures.save(figure, "dueling")


if __name__ == "__main__":
    th.set_num_threads(1)
    print_tables()
    draw()
