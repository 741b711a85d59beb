"""A value means the same however it arrived."""

import json
import shutil
from dataclasses import FrozenInstanceError

import numpy as np
import pytest
import torch as th
from helpers import FIXTURES, IMAGE, VECTOR, RandomEnv, assert_same_weights, get_policy_name, make_small_model
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import HParam
from stable_baselines3.common.save_util import load_from_zip_file

from sb3_dueling import DuelingDoubleDQN, ResumableCheckpointCallback, config, resume
from sb3_dueling.algorithm import buffers
from sb3_dueling.serialization.migrations import migrate_model

VARIATIONS = [
    dict(train_freq=2),
    dict(n_steps=5),
    dict(tau=1.0),
    dict(target_update_interval=20),
    dict(exploration_fraction=0.5),
    dict(exploration_final_eps=0.2),
    dict(learning_rate=1e-4),
    dict(buffer_size=64),
    dict(replay_buffer_class=ReplayBuffer, buffer_size=200),
]


def get_learning_rate(model):
    return model.policy.optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize("seed", range(12))
def test_restating_resolved_values_gives_the_same_run(seed):
    rng = np.random.default_rng(seed)
    space = IMAGE if seed % 4 == 3 else VECTOR
    n_envs = int(rng.choice([1, 8]))
    arguments = dict(seed=seed, policy_kwargs=dict(net_arch=[8]))
    for index in rng.choice(len(VARIATIONS), seed % 3, replace=False):
        arguments |= VARIATIONS[index]

    def build_model(**arguments):
        return DuelingDoubleDQN(
            get_policy_name(space), make_vec_env(lambda: RandomEnv(space), n_envs), device="cpu", **arguments
        )

    def train_model(model):
        return model.learn(96).learn(model.learning_starts)

    expected = train_model(build_model(**arguments))
    values = config.read_settings(vars(expected))
    for name, value in values.items():
        assert build_model(**arguments | {name: value}).get_config() == expected.get_config(), name
    subset = {name: value for name, value in values.items() if rng.random() < 0.5}
    assert expected._n_updates > 0
    for restated in (subset, values):
        assert_same_weights(train_model(build_model(**arguments | restated)), expected)


@pytest.mark.parametrize(
    ("n_envs", "train_freq", "expected"),
    [(8, 8, 16), (1, 4, 1), (1, 256, 64), (64, 1, 16), (1, 1, 1), (1, (1, "episode"), -1)],
)
def test_default_gradient_steps_keep_the_replay_ratio(n_envs, train_freq, expected):
    assert (
        make_small_model(make_vec_env(RandomEnv, n_envs), train_freq=train_freq, gradient_steps=None).gradient_steps
        == expected
    )


def test_attributes_hold_plain_values_and_the_config_is_frozen():
    model = make_small_model(learning_rate=None, buffer_size=np.int64(100), gamma=np.float32(0.5)).learn(24)
    values = config.read_settings(vars(model))
    del values["train_freq"]
    assert json.loads(json.dumps(values)) == values
    assert type(model.learning_rate) is float and f"{model.learning_rate:.0e}" == "2e-03"
    HParam(dict(learning_rate=model.learning_rate), dict(loss=0.0))
    with pytest.raises(FrozenInstanceError):
        model.get_config().gamma = 0.1


def test_learning_rate_decay_is_a_setting():
    assert get_learning_rate(make_small_model(learning_rate=2e-3, learning_rate_decay=False).learn(40)) == 2e-3
    decayed, default = (make_small_model(learning_rate=rate, learning_rate_decay=True).learn(40) for rate in (1e-3, 2e-3))
    assert get_learning_rate(decayed) == get_learning_rate(default) / 2 < 1e-4
    with pytest.raises(ValueError, match="learning_rate_decay=True"):
        make_small_model(learning_rate=lambda _: 1e-3, learning_rate_decay=True)


def test_capacity_doubles_up_to_max_buffer_size():
    settings = make_small_model(buffer_size=100, max_buffer_size=500).get_config()
    assert [buffers.compute_capacity(settings, steps) for steps in (0, 500, 501, 1001, 10**6)] == [100, 100, 200, 400, 500]


def test_a_rejected_assignment_changes_nothing():
    model = make_small_model(replay_buffer_class=ReplayBuffer)
    previous = model.get_config()
    for name, value in dict(gamma=2, n_steps=3).items():
        with pytest.raises(ValueError, match=f"{name}={value}"):
            setattr(model, name, value)
        assert model.get_config() is previous and getattr(model, name) == getattr(previous, name)


@pytest.mark.parametrize("learning_rate", [None, lambda progress: np.float64(1e-3) * progress])
def test_numpy_integers_work_for_every_count(learning_rate, tmp_path):
    counts = dict(buffer_size=100, learning_starts=8, batch_size=4, train_freq=2, gradient_steps=1, n_steps=2, seed=0)
    model = make_small_model(learning_rate=learning_rate, **{name: np.int64(value) for name, value in counts.items()})
    model.learn(np.int64(24), log_interval=np.int64(4)).train(np.int64(2), np.int64(4))
    assert type(get_learning_rate(model)) is float and type(model._n_updates) is int
    model.save(tmp_path / "model")
    assert_same_weights(DuelingDoubleDQN.load(tmp_path / "model"), model)


def test_a_file_of_format_3_with_a_numpy_learning_rate_loads():
    model = DuelingDoubleDQN.load(FIXTURES / "v3/numpy_learning_rate.zip", RandomEnv(), device="cpu")
    assert model.learning_rate_decay and model.learn(120)._n_updates > 0


def test_assigned_schedules_survive_saving(tmp_path):
    model = make_small_model()
    model.exploration_schedule = lambda _: 0.25
    model.lr_schedule = lambda _: 1e-5
    model.save(tmp_path / "model")
    loaded = DuelingDoubleDQN.load(tmp_path / "model", RandomEnv()).learn(24)
    assert (loaded.exploration_rate, get_learning_rate(loaded)) == (0.25, 1e-5)
    loaded = DuelingDoubleDQN.load(tmp_path / "model", RandomEnv(), exploration_final_eps=0.5, learning_rate=1e-4).learn(24)
    assert (loaded.exploration_rate, get_learning_rate(loaded)) == (0.5, 1e-4)


@pytest.mark.parametrize("name", ["alpha", "beta", "eps", "gamma", "n_steps", "prioritized"])
def test_an_assignment_to_the_models_buffer_is_rejected(name):
    with pytest.raises(ValueError, match=rf"`{name}`: assign `model\."):
        setattr(make_small_model().replay_buffer, name, 1)


@pytest.mark.parametrize("reset_num_timesteps", [True, False])
@pytest.mark.parametrize("crash_step", [120, 100])
def test_a_loop_of_learn_calls_resumes_at_the_interrupted_call(crash_step, reset_num_timesteps, tmp_path):
    def run_script(directory, crash_step=np.inf):
        model = make_small_model()
        lifetimes = []
        stop = ConvertCallback(lambda *_: model._scheduler.lifetime_timesteps + 1 < crash_step)
        while len(lifetimes) < 4 and model._scheduler.lifetime_timesteps < crash_step:
            callbacks = [ResumableCheckpointCallback(1000, directory, resume=True), stop]
            model.learn(40, callbacks, reset_num_timesteps=reset_num_timesteps)
            lifetimes.append(model._scheduler.lifetime_timesteps)
        return lifetimes

    assert run_script(tmp_path / "first", crash_step) == [40, 80, crash_step]
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    resume(tmp_path / "second", RandomEnv())
    assert run_script(tmp_path / "first") == [40, 80, 120, 160]
    assert run_script(tmp_path / "second") == [40, 80, 120, 160]
    assert run_script(tmp_path / "first") == [40, 80, 120, 160]


def test_more_envs_than_the_target_update_interval_warns():
    with pytest.warns(
        UserWarning, match=r"greater than the target network update interval \(n_envs=4 > target_update_interval=2\)"
    ):
        make_small_model(make_vec_env(RandomEnv, 4), target_update_interval=2)


def test_a_replay_buffer_loads_after_none_was_assigned(tmp_path):
    model = make_small_model().learn(40)
    model.save_replay_buffer(tmp_path / "buffer")
    model.replay_buffer = None
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.learn(8).replay_buffer.n_stored == 48


def test_an_optimizer_over_all_policy_parameters_saves_and_loads(tmp_path):
    model = make_small_model()
    model.policy.optimizer = th.optim.Adam(model.policy.parameters(), lr=1e-3)
    model.learn(40).save(tmp_path / "model")
    loaded = DuelingDoubleDQN.load(tmp_path / "model", RandomEnv())
    assert_same_weights(loaded, model)
    th.testing.assert_close(*(each.policy.optimizer.state_dict()["state"] for each in (loaded, model)))
    loaded.learn(24)


@pytest.mark.parametrize(
    "changes",
    [
        dict(learning_rate=lambda _: 1e-4),
        dict(learning_rate=1e-4),
        dict(target_update_interval=500),
        dict(buffer_size=1000),
        dict(buffer_size=2_000_000),
        dict(exploration_fraction=0.1),
    ],
)
def test_constructor_assignment_and_load_overrides_agree(changes, tmp_path):
    model = DuelingDoubleDQN("MlpPolicy", RandomEnv())
    model.save(tmp_path / "model")
    expected = DuelingDoubleDQN("MlpPolicy", RandomEnv(), **changes).get_config()
    assert DuelingDoubleDQN.load(tmp_path / "model", **changes).get_config() == expected
    assert DuelingDoubleDQN.load(tmp_path / "model", custom_objects=changes).get_config() == expected
    setattr(model, *next(iter(changes.items())))
    assert model.get_config() == expected


def test_target_update_interval_follows_an_assigned_tau():
    model = make_small_model(tau=1.0)
    model.tau = 0.01
    assert model.target_update_interval is None
    model.tau = 1
    assert model.target_update_interval == 10_000


class OwnTraining(DuelingDoubleDQN):
    train = DQN.train


def test_default_n_steps_follows_the_class_that_loads(tmp_path):
    make_small_model().save(tmp_path / "plain")
    make_small_model(algorithm=OwnTraining, n_steps=3).save(tmp_path / "own")
    assert OwnTraining.load(tmp_path / "plain").n_steps == 1
    assert OwnTraining.load(tmp_path / "own").n_steps == 3


def test_scales_are_fitted_for_a_train_method_of_dqn():
    model = make_small_model(RandomEnv(IMAGE), OwnTraining).learn(24)
    assert model.q_net.features_extractor.scaler.shift.mean() == pytest.approx(0.5, abs=0.1)


def test_a_detached_and_reattached_buffer_keeps_growing():
    model = make_small_model(buffer_size=None).learn(40)
    buffer = model.replay_buffer
    del model.replay_buffer
    assert model.replay_buffer.n_stored == 0
    model.replay_buffer = buffer
    assert (model.replay_buffer.n_stored, model.max_buffer_size) == (40, 1_000_000)


def test_a_script_that_changes_the_model_between_calls_resumes(tmp_path):
    episode = dict(observations=np.zeros((3, 3)), actions=[0, 1], rewards=[0, 1], terminations=[0, 1], truncations=[0, 0])

    def run_script(stop_step, gamma=0.5):
        callbacks = [ResumableCheckpointCallback(1000, tmp_path, resume=True)]
        model = make_small_model(gamma=gamma).learn(40, callbacks)
        model.learning_rate = 1e-4
        model.td_target = "target"
        model.add_episodes([episode])
        callbacks.append(ConvertCallback(lambda *_: model.num_timesteps < stop_step))
        return model.learn(80, callbacks, reset_num_timesteps=False)

    run_script(60)
    with pytest.raises(ValueError, match=r"gamma=0\.5"):
        run_script(np.inf, gamma=0.9)
    model = run_script(np.inf)
    assert (model._num_timesteps_at_start, model.num_timesteps, model.learning_rate) == (60, 120, 1e-4)
    assert model.replay_buffer.offline_dataset.n_stored == 2


def test_migration_derives_the_grown_capacity_and_keeps_the_meaning_of_tau():
    data = load_from_zip_file(FIXTURES / "v3/flat/model.zip", device="cpu")[0]
    data = migrate_model(data | dict(_given=[], buffer_size=60_000, tau=1.0, target_update_interval=None))
    assert (data["buffer_size"], data["max_buffer_size"], data["td_target"]) == (30_000, 1_000_000, "online")
