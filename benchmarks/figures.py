"""The shared style and confidence intervals of the figures in docs/figures/."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "docs" / "figures"
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")  # Okabe-Ito palette, colorblind-safe
REFERENCE_LINE_STYLE = dict(color="black", linestyle="--", linewidth=1)  # for a true value or a threshold


def compute_mean_and_interval(runs):
    """Return the mean over the first axis (seeds), and the half-width of its 95% Student's t interval."""
    return np.mean(runs, 0), stats.t.ppf(0.975, len(runs) - 1) * stats.sem(runs, 0)


def format_mean_and_interval(runs, digits=2):
    """Format one value per seed as "mean ± half-width"."""
    mean, half_width = compute_mean_and_interval(runs)
    return f"{mean:,.{digits}f} ± {half_width:,.{digits}f}"


def create_figure(rows=1, columns=1, **subplot_kwargs):
    """Return a figure and its axes, of shape (rows, columns)."""
    figure = Figure(figsize=(1 + 3.6 * columns, 3.4 * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **subplot_kwargs)
    for ax in axes.flat:
        ax.set_prop_cycle(color=COLORS)
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(alpha=0.25)
    return figure, axes


def plot_mean(ax, x, runs, label, **line_kwargs):
    """Plot the mean and the 95% confidence interval of ``runs``, of shape (seeds, len(x))."""
    mean, half_width = compute_mean_and_interval(runs)
    (line,) = ax.plot(x, mean, label=label, **line_kwargs)
    ax.fill_between(x, mean - half_width, mean + half_width, color=line.get_color(), alpha=0.2, linewidth=0)


def save(figure, name):
    path = OUTPUT_DIRECTORY / f"{name}.png"
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    print(f"Saved {path}")
