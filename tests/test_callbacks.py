import random

import gymnasium as gym
import numpy as np
import pytest
import torch as th
import yaml
from helpers import IMAGE, VECTOR, Counter, RandomEnv, StochasticExtractor, assert_same_weights, make_small_model
from stable_baselines3 import DQN
from stable_baselines3.common.atari_wrappers import ClipRewardEnv
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import CallbackList, EvalCallback, EveryNTimesteps
from stable_baselines3.common.logger import KVWriter, Logger, configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_dueling.callbacks import EpisodePlotCallback, OverestimationCallback, ReplayHealthCallback
from sb3_dueling.evaluation import evaluate_overestimation

pytest.importorskip("matplotlib")


class LogRecorder(dict, KVWriter):
    """The logged values, by step."""

    def write(self, key_values, key_excluded, step=0):
        self.setdefault(step, {}).update(key_values)

    def get_column(self, key):
        return {step: row[key] for step, row in self.items() if key in row}


def learn_and_record(model, n_steps, callback):
    rows = LogRecorder()
    model.set_logger(Logger(None, [rows]))
    model.learn(n_steps, callback)
    return rows


class GlobalRngEnv(RandomEnv):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + random.random() + np.random.rand() + th.rand(()).item(), *rest


@pytest.mark.parametrize(
    ("space", "policy_kwargs"),
    [(VECTOR, {}), (VECTOR, dict(features_extractor_class=StochasticExtractor)), (IMAGE, {})],
    ids=["dense", "dropout", "image"],
)
def test_callbacks_do_not_change_training(space, policy_kwargs, monkeypatch, tmp_path):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *args: None)  # it is slow, and does not use the model

    def train_with_callbacks(callbacks):
        env = VecNormalize(DummyVecEnv([lambda: GlobalRngEnv(space)] * 2)) if space is VECTOR else GlobalRngEnv(space)
        model = make_small_model(env, policy_kwargs=policy_kwargs, policy="MlpPolicy" if space is VECTOR else "CnnPolicy")
        return model, learn_and_record(model, 64, callbacks)

    monitored_model, rows = train_with_callbacks(
        [
            OverestimationCallback(GlobalRngEnv(space), 7, 1),
            EpisodePlotCallback(GlobalRngEnv(space), 25, tmp_path, n_frames=1),
            ReplayHealthCallback(5),
        ]
    )
    assert all(rows.get_column(key) for key in ("overestimation/bias", "episode/plot", "replay/age_mean"))
    assert_same_weights(monitored_model, train_with_callbacks(None)[0])


def test_overestimation_is_logged_at_its_step():
    model = make_small_model(DummyVecEnv([RandomEnv] * 2), learning_starts=100)
    rows = learn_and_record(model, 24, OverestimationCallback(RandomEnv(), 5, 2, seed=1))
    for name, value in evaluate_overestimation(model, RandomEnv(), 2, seed=1)._asdict().items():
        assert rows.get_column(f"overestimation/{name}") == {10: value, 20: value}


@pytest.mark.parametrize("placement", ["sibling", "nested", "callback_after_eval", "callback_on_new_best"])
def test_eval_env_defaults_to_that_of_eval_callback(placement):
    overestimation_callback = OverestimationCallback(eval_freq=1 if placement.startswith("callback") else 8, n_eval_episodes=1)
    child = {placement: overestimation_callback} if placement.startswith("callback") else {}
    eval_callback = EvalCallback(Monitor(Counter(2, lambda *_: 4.0)), eval_freq=8, n_eval_episodes=1, verbose=0, **child)
    callbacks = dict(
        sibling=[overestimation_callback, eval_callback],
        nested=[overestimation_callback, EveryNTimesteps(99, CallbackList([eval_callback]))],
    ).get(placement, eval_callback)
    rows = learn_and_record(make_small_model(Counter()), 8, callbacks)
    assert rows.get_column("overestimation/discounted_return") == {8: pytest.approx((6 + 4) / 2)}


def test_replay_health_of_known_priorities():
    model = make_small_model(
        DummyVecEnv([Counter] * 2),
        train_freq=1,
        learning_starts=0,
        buffer_size=8,
        prioritized_replay_alpha=1,
        prioritized_replay_eps=0,
        batch_size=4,
    )

    def train(**_):  # all the priority is on the second latest row
        buffer = model.replay_buffer
        indices = np.arange(buffer.n_stored)
        buffer.update_priorities(indices, (buffer.ages(indices) == 2) + 1e-12)
        buffer.sample(4)

    model.train = train
    row = learn_and_record(model, 20, ReplayHealthCallback(5))[20]
    assert (row["replay/size"], row["replay/age_mean"], row["replay/ages"].tolist()) == (8, 2, [2] * 20)
    assert row["replay/age_ratio"] == pytest.approx(2 / 3)  # the stored ages are 0, 2, 4 and 6
    assert (row["replay/effective_size"], row["replay/effective_share"]) == pytest.approx((2, 0.25))


def test_uniform_replay_is_the_baseline_and_warm_up_has_no_ages():
    model = make_small_model(prioritized_replay=False, learning_starts=50, batch_size=256)
    rows = learn_and_record(model, 100, ReplayHealthCallback(50))
    assert rows.get_column("replay/effective_share") == {50: 1, 100: 1}
    assert rows.get_column("replay/age_ratio") == {100: pytest.approx(1, abs=0.05)}


def test_callbacks_built_from_yaml_log_to_tensorboard(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    classes = dict(overestimation=OverestimationCallback, plot=EpisodePlotCallback, replay=ReplayHealthCallback)
    entries = yaml.safe_load("""
        overestimation: {eval_env: CartPole-v1, eval_freq: 3e1, n_eval_episodes: 1.0, max_steps: 1e2, seed: 0}
        plot: {eval_env: CartPole-v1, eval_freq: !!float 3e1, action_names: [left, right]}
        replay: {log_freq: 3e1}
    """)
    entries["plot"]["save_path"] = str(tmp_path / "plots")
    model = make_small_model(DummyVecEnv([lambda: gym.make("CartPole-v1")]))
    model.set_logger(configure(str(tmp_path), ["stdout", "log", "json", "csv", "tensorboard"]))
    model.learn(32, [classes[name](**arguments) for name, arguments in entries.items()])
    model.logger.close()

    accumulator = events.EventAccumulator(str(tmp_path)).Reload()
    scalar_events = accumulator.Scalars("overestimation/bias") + accumulator.Scalars("replay/effective_size")
    assert [
        event.step for event in scalar_events + accumulator.Images("episode/plot") + accumulator.Histograms("replay/ages")
    ] == [30] * 4
    assert [path.name for path in (tmp_path / "plots").iterdir()] == ["episode_30_steps.png"]


def test_plot_callback_without_output_warns():
    with pytest.warns(UserWarning, match="has no output: `save_path=None`"):
        assert not learn_and_record(make_small_model(), 4, EpisodePlotCallback(RandomEnv(), 1)).get_column("episode/plot")


def test_invalid_setup_is_rejected_before_the_first_step():
    env = RandomEnv()
    model = make_small_model(env)
    for algorithm, callback, message in [
        (model, OverestimationCallback(), "`eval_env=None`"),
        (model, OverestimationCallback(env), "is the training env"),
        (model, EpisodePlotCallback(model.get_env()), "is the training env"),
        (model, OverestimationCallback(Counter()), "wrappers of the training env"),
        (model, OverestimationCallback(ClipRewardEnv(RandomEnv())), "clip_reward"),
        (model, EpisodePlotCallback(RandomEnv(), action_names=["one"]), "3 names"),
        (make_small_model(env, DQN), OverestimationCallback(RandomEnv()), "not DQN"),
        (make_small_model(env, replay_buffer_class=ReplayBuffer), ReplayHealthCallback(), "not ReplayBuffer"),
    ]:
        with pytest.raises(ValueError, match=message):
            algorithm.learn(4, callback)
    assert not env.actions


@pytest.mark.parametrize(
    ("callback_class", "name"),
    [(OverestimationCallback, "eval_freq"), (EpisodePlotCallback, "max_steps"), (ReplayHealthCallback, "log_freq")],
)
@pytest.mark.parametrize("value", [0, "text", 2.5])
def test_invalid_counts_are_rejected(callback_class, name, value):
    with pytest.raises(ValueError, match=f"{name}={value!r}"):
        callback_class(**{name: value})
