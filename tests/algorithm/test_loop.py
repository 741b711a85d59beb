"""The rollout loop, as observed by callbacks and subclasses."""

import copy

import numpy as np
import pytest
import torch as th
from helpers import Counter, Strict, add_step, flatten_state, make_small_model
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_dueling import DuelingDoubleDQN, ResumableCheckpointCallback, resume
from sb3_dueling.serialization import snapshots

COMPARED_LOCALS = (
    *("total_timesteps", "log_interval", "tb_log_name", "reset_num_timesteps", "progress_bar", "train_freq", "action_noise"),
    *("learning_starts", "num_collected_steps", "num_collected_episodes", "continue_training", "new_obs", "rewards", "dones"),
)


def zero_episode_time(info):
    return info | ({"episode": info["episode"] | {"t": 0}} if "episode" in info else {})


class RecordingCallback(BaseCallback):
    """Records, at each event, the locals and model state that do not depend on the actions."""

    def __init__(self, stop_timestep=np.inf):
        super().__init__()
        self.stop_timestep = stop_timestep
        self.events = []
        self.local_names = []
        self.recorded_values = []

    def record_event(self, event):
        model = self.model
        variables = self.locals
        self.events.append((event, self.n_calls, model.num_timesteps, model._n_updates))
        self.local_names.append(set(variables))
        values = {name: variables[name] for name in COMPARED_LOCALS if name in variables}
        if event == "step":
            array_names = ("actions", "buffer_actions", "new_obs", "rewards", "dones")
            values |= {
                f"shape and dtype of {name}": (variables[name].shape, variables[name].dtype.name) for name in array_names
            }
            values |= dict(infos=list(map(zero_episode_time, variables["infos"])), last_obs=model._last_obs)
            values |= dict(stored=model.replay_buffer.pos, episodes=(model._episode_num, len(model.ep_info_buffer)))
            assert variables["self"] is model and variables["callback"] is self
            assert variables["env"] is model.env and variables["replay_buffer"] is model.replay_buffer
        self.recorded_values.append(copy.deepcopy(values))

    def _on_training_start(self):
        self.record_event("training start")

    def _on_rollout_start(self):
        self.record_event("rollout start")

    def _on_step(self):
        self.record_event("step")
        return self.num_timesteps < self.stop_timestep

    def _on_rollout_end(self):
        self.record_event("rollout end")

    def _on_training_end(self):
        self.record_event("training end")


@pytest.mark.parametrize(
    ("n_envs", "train_freq", "stop_timestep"),
    [(1, 4, np.inf), (3, 2, np.inf), (1, (2, "episode"), np.inf), (2, 4, 22), (2, 4, 24)],
)
@pytest.mark.parametrize("time_limit", [False, True])
def test_callback_events_and_locals_match_dqn(n_envs, train_freq, stop_timestep, time_limit):
    actual = RecordingCallback(stop_timestep)
    reference = RecordingCallback(stop_timestep)
    for algorithm, callback in ((DuelingDoubleDQN, actual), (DQN, reference)):
        env = make_vec_env(lambda: Counter(3, lambda episode, step: episode + step, time_limit), n_envs)
        make_small_model(env, algorithm, train_freq=train_freq).learn(40, callback, tb_log_name="run")
    assert actual.events == reference.events and len({event for event, *_ in actual.events}) == 5
    for event, local_names, expected in zip(actual.events, actual.local_names, reference.local_names, strict=True):
        # DQN's loop over the envs leaks these two locals from the previous step.
        assert expected - {"idx", "done"} <= local_names, event
    for event, values, expected in zip(actual.events, actual.recorded_values, reference.recorded_values, strict=True):
        np.testing.assert_equal({name: values[name] for name in expected}, expected, err_msg=str(event))


def test_callback_can_modify_stored_rewards():
    def add_bonus(variables, _):
        variables["rewards"] += 10
        return True

    for algorithm in (DuelingDoubleDQN, DQN):
        model = make_small_model(Counter(3, lambda episode, step: step), algorithm).learn(4, add_bonus)
        assert model.replay_buffer.rewards[:4, 0].tolist() == [11, 12, 13, 11]


class ConstantActionDQN(DuelingDoubleDQN):
    def _sample_action(self, learning_starts, action_noise=None, n_envs=1):
        return np.ones(n_envs, int), np.ones(n_envs, int)


def test_subclass_overriding_sample_action_saves_checkpoints(tmp_path):
    class CrashingCallback(BaseCallback):
        def _on_step(self):
            if self.num_timesteps == 35:
                raise RuntimeError("crash")
            return True

    with pytest.raises(RuntimeError, match="crash"):
        make_small_model(Counter(), ConstantActionDQN).learn(
            48, [ResumableCheckpointCallback(10, tmp_path, keep=9), CrashingCallback()]
        )
    assert sorted(int(directory.name.split("_")[2]) for directory in snapshots.list_checkpoints(tmp_path)) == [10, 20, 30]
    model = resume(tmp_path, Counter())
    assert type(model) is ConstantActionDQN and model.num_timesteps == model.replay_buffer.pos == 48
    assert model.replay_buffer.actions[:48].all()


@pytest.mark.parametrize("n_envs", [1, 3])
def test_masks_apply_when_subclass_passes_copy_to_predict(n_envs):
    class CopyingDQN(DuelingDoubleDQN):
        def predict(self, observation, state=None, episode_start=None, deterministic=False):
            return super().predict(observation.copy(), state, episode_start, deterministic)

    options = dict(exploration_initial_eps=0.5, exploration_final_eps=0.5)
    # The env asserts that each action is legal.
    copying_model, base_model = (
        make_small_model(make_vec_env(Strict, n_envs), algorithm, **options).learn(96)
        for algorithm in (CopyingDQN, DuelingDoubleDQN)
    )
    np.testing.assert_array_equal(copying_model.replay_buffer.actions, base_model.replay_buffer.actions)


@pytest.mark.parametrize("accelerate", [True, False])
@pytest.mark.parametrize("source", ["add", "file", "file and loaded model"])
def test_train_works_before_first_learn(source, accelerate, tmp_path):
    # Not make_small_model, which sets a logger.
    model = DuelingDoubleDQN("MlpPolicy", Counter(), learning_rate=1e-3, buffer_size=50, accelerate=accelerate, device="cpu")
    if source == "add":
        for state in range(10):
            add_step(model.replay_buffer, state, reward=1.0)
    else:
        make_small_model(Counter(), gradient_steps=0).learn(12).save_replay_buffer(tmp_path / "buffer")
        if source == "file and loaded model":
            model.save(tmp_path / "model")
            model = DuelingDoubleDQN.load(tmp_path / "model", device="cpu")
        model.load_replay_buffer(tmp_path / "buffer")
    initial_weights = flatten_state(model.q_net)
    model.train(3, 8)
    trained_weights = flatten_state(model.q_net)
    assert model._n_updates == 3 and trained_weights.isfinite().all() and not trained_weights.equal(initial_weights)


@pytest.mark.parametrize("accelerate", [True, False])
@pytest.mark.parametrize("interval", [None, 8])
def test_tau_0_never_updates_target(interval, accelerate):
    model = make_small_model(tau=0, target_update_interval=interval, accelerate=accelerate)

    def get_parameter_vectors():
        return [th.nn.utils.parameters_to_vector(network.parameters()) for network in (model.q_net, model.q_net_target)]

    online, target = get_parameter_vectors()
    model.learn(48)
    assert not get_parameter_vectors()[0].equal(online) and get_parameter_vectors()[1].equal(target)
