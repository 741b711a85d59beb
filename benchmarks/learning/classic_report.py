"""Tables and figures for the results of classic.py and recipes.py."""

from collections import defaultdict

import gymnasium as gym
import numpy as np

from benchmarks import records
from benchmarks.figures import COLORS, REFERENCE_LINE_STYLE, create_figure, save
from benchmarks.harness import print_table
from benchmarks.learning.classic import BUDGETS, DISCRETE_TASKS, GAMES, SPLITS

RUNS = defaultdict(list)
for result in sorted(records.load("learning"), key=lambda result: result["seed"]):
    RUNS[result["agent"], result["task"]].append(result)


def get_column(agent, task, name):
    return np.array([run[name] for run in RUNS[agent, task]])


def format_per_seed(agent, task, name="score", digits=0):
    return ", ".join(f"{value:.{digits}f}" for value in get_column(agent, task, name))


def format_steps(agent, task):
    return f"{RUNS[agent, task][0]['steps'] // 1000}k"


def format_median_seconds(task):
    return f"{np.median(get_column('defaults', task, 'cpu_seconds')):.0f}"


def interpolate_curves(agent, task):
    """Return the curves interpolated to common timesteps, with shape (seeds, points, [steps, seconds, return])."""
    grid = np.linspace(0, RUNS[agent, task][0]["steps"], 26)[1:]
    runs = [np.array(run["curve"]) for run in RUNS[agent, task]]
    return np.array(
        [[np.interp(grid, run[:, 0], run[:, index]) if index else grid for index in range(3)] for run in runs]
    ).transpose(0, 2, 1)


def print_tables():
    rows = []
    for task in BUDGETS:
        (baseline_seconds,) = (run["cpu_seconds"] for run in RUNS["sb3", task] if run.get("side_by_side"))
        recipe_seconds = get_column("recipe", task, "cpu_seconds").mean()
        scores = get_column("recipe", task, "score")
        baseline = [format_steps("sb3", task), format_per_seed("sb3", task), f"{baseline_seconds:.0f}"]
        recipe = [format_steps("recipe", task), len(scores), f"{scores.mean():.1f}", f"{scores.min():.0f}"]
        rows.append([task, *baseline, *recipe, f"{recipe_seconds:.1f}", f"**1/{baseline_seconds / recipe_seconds:.0f}**"])
    print_table(
        ["Task", "SB3: steps", "Scores", "Seconds", "Ours: steps", "Seeds", "Mean", "Lowest", "Seconds", "Time ratio"], rows
    )

    rows = []
    for task in BUDGETS:
        threshold = gym.spec(task).reward_threshold
        scores = get_column("defaults", task, "score")
        reached = f"{(scores >= threshold).sum()} of {len(scores)}"
        rows.append(
            [
                task,
                format_steps("defaults", task),
                f"{threshold:g}",
                reached,
                format_per_seed("defaults", task),
                format_median_seconds(task),
            ]
        )
    print_table(["Task", "Steps", "Threshold", "Reached", "Scores", "Seconds"], rows)
    rows = [
        [
            task,
            format_steps("defaults", task),
            best,
            format_per_seed("defaults", task, digits=2 if 0 < best < 1 else 1),
            format_median_seconds(task),
        ]
        for task, (_, best) in DISCRETE_TASKS.items()
    ]
    print_table(["Task", "Steps", "Best possible", "Scores", "Seconds"], rows)

    print_table(["Task", *SPLITS], [[task, *(format_per_seed(name, task) for name in SPLITS)] for task in BUDGETS])
    rows = [[task, format_per_seed("sb3", task), format_per_seed("zoo settings", task)] for task in BUDGETS]
    print_table(["Task", "DQN", "DuelingDoubleDQN"], rows)

    columns = ("score", 1), ("training_return", 1), ("cpu_seconds", 0)
    rows = [[game, *(format_per_seed("recipe", game, *column) for column in columns)] for game in GAMES]
    print_table(["Game", "Greedy", "Last 100 training episodes", "Seconds"], rows)


def draw_curves():
    figure, axes = create_figure(2, len(BUDGETS))
    for task, (steps_ax, seconds_ax) in zip(BUDGETS, axes.T, strict=True):
        for (agent, label), color in zip((("recipe", "DuelingDoubleDQN"), ("sb3", "SB3 DQN, tuned")), COLORS, strict=False):
            for index, ax in enumerate((steps_ax, seconds_ax)):
                runs = interpolate_curves(agent, task) / [1000, 1, 1]
                ax.plot(runs[..., index].T, runs[..., 2].T, color=color, alpha=0.2, linewidth=0.8)
                ax.plot(runs[..., index].mean(0), runs[..., 2].mean(0), color=color, linewidth=2, label=label)
        steps_ax.set(title=task, xlabel="Thousand steps")
        seconds_ax.set(xlabel="Seconds", xscale="log")
    for ax in axes[:, 0]:
        ax.set_ylabel("Training return, with exploration")
    axes[0, 2].legend(loc="lower right")
    save(figure, "learning_curves")


def draw_time_to_score():
    figure, axes = create_figure(1, len(BUDGETS))
    for task, ax in zip(BUDGETS, axes[0], strict=True):
        for agent, label in (("recipe", "DuelingDoubleDQN"), ("sb3", "SB3 DQN, tuned")):
            ax.scatter(get_column(agent, task, "cpu_seconds"), get_column(agent, task, "score"), label=label, alpha=0.7)
        ax.axhline(gym.spec(task).reward_threshold, label="Reward threshold", **REFERENCE_LINE_STYLE)
        ax.set(title=task, xlabel="Seconds of training on one core", xlim=0)
        ax.margins(y=0.25)
    axes[0, 0].set_ylabel("Last model's score, a dot a seed")
    axes[0, 0].legend(loc="lower center")
    save(figure, "time_to_score")
