"""Predicted against true value for each ``td_target``, where rewards are noisy and all actions are equally good."""

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.logger import Logger

from benchmarks import figures
from benchmarks.harness import print_table
from benchmarks.records import measured
from sb3_dueling import DuelingDoubleDQN

SEEDS = range(100, 110)
N_STATES = 5
N_ACTIONS = 10
GAMMA = 0.9
MEAN_REWARD = 0.1
NOISE = 1.0
TRUE_VALUE = MEAN_REWARD / (1 - GAMMA)
UPDATES = 4000
EVALUATION_INTERVAL = 50
SOFT = dict(tau=0.02)
HARD = dict(tau=1.0, target_update_interval=50)
PANELS = {
    "Fresh noise, copy every 50 updates": (HARD, None),
    "Fresh noise, soft update": (SOFT, None),
    "100 stored tosses, soft update": (SOFT, 100),
}
TD_TARGETS = ("online", "target", "double")


def make_offline_model(transitions, seed, network, **settings):
    """
    Return a model whose buffer holds ``transitions``, ready for ``train()``. The other experiments use it too.

    :param transitions: Rows of (state, action, reward, next state, whether the episode ends)
    :param network: The ``policy_kwargs``. States reach the network one-hot.
    """
    n_states, n_actions = (1 + max(row[column] for row in transitions) for column in (0, 1))
    env = gym.Env()  # never stepped
    env.observation_space = gym.spaces.Discrete(n_states)
    env.action_space = gym.spaces.Discrete(n_actions)
    default_settings = dict(
        batch_size=32,
        n_steps=1,
        cut_traces=False,
        td_target="double",
        loss="mse",
        max_grad_norm=10,
        prioritized_replay=False,
        scale_rewards=False,
        policy_kwargs=dict(activation_fn=th.nn.ReLU, layer_norm=False, standardize_inputs=False) | network,
    )
    model = DuelingDoubleDQN(
        "MlpPolicy", env, buffer_size=len(transitions), seed=seed, device="cpu", **default_settings | settings
    )
    model.set_logger(Logger(None, []))
    for state, action, reward, next_state, done in transitions:
        model.replay_buffer.add(*np.array([[state], [next_state], [action]]), np.array([reward]), np.array([done]), [{}])
    return model


def make_ring_transitions(rewards):
    """Return transitions in which every action leads to the next state. ``rewards`` is (states, actions, samples)."""
    return [
        (state, action, reward, (state + 1) % len(rewards), False) for (state, action, _), reward in np.ndenumerate(rewards)
    ]


def sample_coin_rewards(seed, n_samples=None):
    """Return ``n_samples`` rewards per action. If None, both outcomes once, so uniform replay gives independent noise."""
    size = (N_STATES, N_ACTIONS)
    signs = np.random.default_rng(seed).choice([-1, 1], (*size, n_samples)) if n_samples else np.tile([-1, 1], (*size, 1))
    return MEAN_REWARD + NOISE * signs


def compute_empirical_value(rewards):
    """Return the mean optimal state value of the MDP in which each action has its mean reward in the buffer."""
    return rewards.mean(2).max(1).mean() / (1 - GAMMA)


def record_learning_curve(model, updates, measure):
    """Train, and return ``measure(model)`` after every ``EVALUATION_INTERVAL`` updates."""
    curve = []
    for _ in range(updates // EVALUATION_INTERVAL):
        model.train(EVALUATION_INTERVAL, model.batch_size)
        for _ in range(EVALUATION_INTERVAL):
            model._on_step()  # as learn() does: this is where a `target_update_interval` is counted
        curve.append(measure(model))
    return np.array(curve)


def record_predicted_values(td_target, target_update, rewards, seed, updates=UPDATES):
    """Return the mean over states of max Q during training."""
    network = dict(dueling="mean", net_arch=[32], stream_arch=[])
    settings = dict(td_target=td_target, gamma=GAMMA, learning_rate=3e-3, **target_update)
    model = make_offline_model(make_ring_transitions(rewards), seed, network, **settings)
    return record_learning_curve(model, updates, lambda model: model.q_values(np.arange(N_STATES)).max(1).mean())


def load_results(panel, td_target):
    """Return the predicted values, with shape (seeds, points)."""

    def run(task, td_target, seed):
        target_update, n_samples = PANELS[task]
        return dict(
            values=record_predicted_values(td_target, target_update, sample_coin_rewards(seed, n_samples), seed)
            .astype(float)
            .round(3)
            .tolist()
        )

    return np.array([measured("theory", run, task=panel, td_target=td_target, seed=seed)["values"] for seed in SEEDS])


def print_tables():
    rows = []
    for panel in PANELS:
        online, target, double = (
            load_results(panel, td_target)[:, UPDATES // EVALUATION_INTERVAL // 2 :].mean(1) for td_target in TD_TARGETS
        )
        rows.append([panel, *map(figures.format_mean_and_interval, (online, target, double, target - double))])
    print_table(["Rewards and target network", *(f'`"{td_target}"`' for td_target in TD_TARGETS), "target - double"], rows)


def draw():
    figure, (axes,) = figures.create_figure(1, len(PANELS), sharey=True)
    for ax, (panel, (_, n_samples)) in zip(axes, PANELS.items(), strict=True):
        for td_target in reversed(TD_TARGETS):
            figures.plot_mean(
                ax,
                np.arange(EVALUATION_INTERVAL, UPDATES + 1, EVALUATION_INTERVAL),
                load_results(panel, td_target),
                f'td_target="{td_target}"',
            )
        ax.axhline(TRUE_VALUE, label="true value", **figures.REFERENCE_LINE_STYLE)
        if n_samples:
            empirical_value = np.mean([compute_empirical_value(sample_coin_rewards(seed, n_samples)) for seed in SEEDS])
            ax.axhline(
                empirical_value, label="optimum of the stored data", **figures.REFERENCE_LINE_STYLE | dict(linestyle=":")
            )
        ax.set(title=panel, xlabel="Updates")
    axes[0].set_ylabel("Predicted value (max Q)")
    figure.legend(*axes[-1].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figures.save(figure, "overestimation")


if __name__ == "__main__":
    th.set_num_threads(1)
    print_tables()
    draw()
