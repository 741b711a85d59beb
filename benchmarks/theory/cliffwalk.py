"""Updates to convergence on Blind Cliffwalk (Schaul et al. 2016), with uniform and with prioritized replay."""

import numpy as np
import torch as th

from benchmarks import figures
from benchmarks.harness import print_table
from benchmarks.records import measured
from benchmarks.theory.overestimation import make_offline_model

SEEDS = range(100, 110)
LENGTHS = (4, 6, 8, 10, 12, 14)
ALPHAS = {"Uniform": None, "alpha = 0.3": 0.3, "alpha = 0.6": 0.6}
TOLERANCE = 1e-3
EVALUATION_INTERVAL = 20
MAX_UPDATES = 200_000


def make_transitions(n_states):
    """
    Return the transitions of all 2^n action sequences. The correct action alternates, and the other ends the episode.
    Only the last correct action is rewarded, so one transition in 2^(n+1) - 2 has a reward.
    """
    transitions = []
    for state in range(n_states):
        correct_action = state % 2
        is_last = state == n_states - 1
        state_transitions = [
            (state, correct_action, float(is_last), (state + 1) % n_states, is_last),
            (state, 1 - correct_action, 0.0, 0, True),
        ]
        transitions += state_transitions * 2 ** (n_states - 1 - state)
    return transitions


def compute_discount(n_states):
    return 1 - 1 / n_states


def compute_true_q_values(n_states):
    states = np.arange(n_states)
    q_values = np.zeros((n_states, 2))
    q_values[states, states % 2] = compute_discount(n_states) ** states[::-1]
    return q_values


def count_updates_to_converge(n_states, alpha, seed):
    """Count updates until the mean squared error of Q is below ``TOLERANCE``. ``alpha=None`` is uniform replay."""
    transitions = make_transitions(n_states)
    np.random.default_rng(seed).shuffle(transitions)  # otherwise stratified sampling would cover the states in order
    network = dict(dueling="mean", net_arch=[32], stream_arch=[])
    settings = dict(gamma=compute_discount(n_states), learning_rate=3e-3, tau=0.02)
    if alpha is not None:
        settings.update(
            prioritized_replay=True, prioritized_replay_alpha=alpha, prioritized_replay_beta0=0.4, prioritized_replay_eps=1e-6
        )
    model = make_offline_model(transitions, seed, network, **settings)
    true_q_values = compute_true_q_values(n_states)
    for updates in range(EVALUATION_INTERVAL, MAX_UPDATES + 1, EVALUATION_INTERVAL):
        model.train(EVALUATION_INTERVAL, model.batch_size)
        if np.square(model.q_values(np.arange(n_states)) - true_q_values).mean() < TOLERANCE:
            return updates
    raise RuntimeError(f"No convergence in {MAX_UPDATES} updates with {n_states} states, alpha {alpha} and seed {seed}.")


def load_results(alpha):
    """Return the update counts, with shape (seeds, lengths)."""

    def run(task, alpha, seed):
        return dict(updates=[count_updates_to_converge(n_states, alpha, seed) for n_states in LENGTHS])

    return np.array([measured("theory", run, task="cliffwalk", alpha=alpha, seed=seed)["updates"] for seed in SEEDS])


def print_tables():
    columns = [[figures.format_mean_and_interval(runs, 0) for runs in load_results(alpha).T] for alpha in ALPHAS.values()]
    sizes = [f"{len(make_transitions(n_states)):,}" for n_states in LENGTHS]
    print_table(["States", "Transitions", *ALPHAS], zip(LENGTHS, sizes, *columns, strict=True))


def draw():
    figure, ((ax,),) = figures.create_figure()
    figure.set_size_inches(6, 4)
    for label, alpha in ALPHAS.items():
        figures.plot_mean(
            ax, [len(make_transitions(n_states)) for n_states in LENGTHS], load_results(alpha), label, marker="o"
        )
    ax.set(title="Blind Cliffwalk", xlabel="Stored transitions, one of them rewarded", ylabel="Updates to convergence")
    ax.set(xscale="log", yscale="log")
    ax.legend()
    figures.save(figure, "cliffwalk")


if __name__ == "__main__":
    th.set_num_threads(1)
    print_tables()
    draw()
