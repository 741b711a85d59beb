"""Usage patterns of SB3's DQN, on the accelerated and the eager path."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import (
    SCALAR,
    SPACES,
    Counter,
    RandomEnv,
    assert_same_weights,
    flatten_parameters,
    flatten_state,
    make_small_model,
)
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecNormalize
from stable_baselines3.dqn import MlpPolicy as SB3MlpPolicy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_dueling import DuelingDoubleDQN, MlpPolicy, PrioritizedReplayBuffer


@pytest.fixture(params=[True, False], ids=["accelerated", "eager"])
def make_model(request):
    return partial(make_small_model, accelerate=request.param)


def assert_trains(model, n_steps=48):
    before = flatten_parameters(model.q_net)
    after = flatten_parameters(model.learn(n_steps).q_net)
    assert after.isfinite().all() and not after.equal(before)
    return model


@pytest.mark.parametrize("name", SPACES)
def test_each_space_trains_and_loads_with_multiple_envs(make_model, name, tmp_path):
    model = assert_trains(make_model(make_vec_env(partial(RandomEnv, SPACES[name]), 3), n_steps=3))
    model.save(tmp_path / "model")
    loaded = DuelingDoubleDQN.load(tmp_path / "model", RandomEnv(SPACES[name]))
    assert_same_weights(model, loaded)
    assert_trains(loaded, 24)


@pytest.mark.parametrize("start", [-1, 2])
def test_discrete_actions_with_nonzero_start(make_model, start):
    model = assert_trains(
        make_model(RandomEnv(action_space=spaces.Discrete(3, start=start)), learning_rate=0.02, train_freq=1), 200
    )
    assert set(model.env.get_attr("actions")[0]) == {start, start + 1, start + 2}
    states = model.replay_buffer.observations[:20, 0]
    expected = model.q_values(states).argmax(1) + start
    np.testing.assert_array_equal(model.predict(states, deterministic=True)[0], expected)
    np.testing.assert_array_equal(model.policy.predict(states)[0], expected)
    assert np.median(expected) > start  # the reward grows with the action


@pytest.mark.parametrize("is_dict", [False, True])
def test_vec_normalize_applies_at_sampling(is_dict):
    space = spaces.Dict(x=SCALAR) if is_dict else SCALAR
    env = VecNormalize(DummyVecEnv([lambda: RandomEnv(space)]))
    statistics = env.obs_rms["x"] if is_dict else env.obs_rms
    statistics.mean[:] = 10
    statistics.var[:] = 4
    env.ret_rms.var = 16
    env.clip_reward = 1.5
    buffer = PrioritizedReplayBuffer(4, space, env.action_space, "cpu", n_steps=2, gamma=0.5)
    obs = dict(x=np.array([[14.0]])) if is_dict else np.array([[14.0]])
    buffer.extend([obs] * 2, [obs] * 2, np.zeros((2, 1)), np.array([[4], [400]]), np.zeros((2, 1)), [[{}]] * 2)
    sample = buffer.sample(2, env)
    for observations in (sample.observations, sample.next_observations):
        assert (observations["x"] if is_dict else observations).tolist() == [[2], [2]]
    assert sample.rewards.tolist() == [[1 + 0.5 * 1.5], [1.5]]


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_vec_normalize_stores_raw_transitions(make_model, dtype):
    env = Counter(3, lambda episode, step: step, time_limit=True)
    env.observation_space = spaces.Box(0, 10**6, (1,), dtype)
    buffer = assert_trains(make_model(VecNormalize(DummyVecEnv([lambda: env])))).replay_buffer
    np.testing.assert_allclose(buffer.next_observations[:48], buffer.observations[:48] + 1, atol=1e-3)
    assert buffer.rewards[:4, 0].tolist() == [1, 2, 3, 1]


def test_her_trains_saves_and_loads(make_model, tmp_path):
    options = dict(replay_buffer_class=HerReplayBuffer, replay_buffer_kwargs=dict(n_sampled_goal=2))
    model = assert_trains(make_model(BitFlippingEnv(4, max_steps=4), **options))
    assert (model.prioritized_replay, model.n_steps) == (False, 1)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = DuelingDoubleDQN.load(tmp_path / "model", BitFlippingEnv(4, max_steps=4))
    loaded.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=False)
    assert assert_trains(loaded).replay_buffer.pos == 96


def test_assigned_sb3_buffer_disables_prioritized_replay(make_model):
    model = make_model()
    model.replay_buffer = ReplayBuffer(100, model.observation_space, model.action_space, "cpu")
    assert not assert_trains(model).prioritized_replay


def test_buffer_subclass_overriding_sample_is_used(make_model):
    class RewardOffsetBuffer(PrioritizedReplayBuffer):
        def sample(self, batch_size, env=None):
            sample = super().sample(batch_size, env)
            return sample._replace(rewards=sample.rewards + 1000)

    assert assert_trains(make_model(replay_buffer_class=RewardOffsetBuffer)).replay_buffer.sampler.max_priority > 500


@pytest.mark.parametrize(
    ("options", "n_envs"),
    [
        (dict(train_freq=(2, "episode"), gradient_steps=3), 1),
        (dict(train_freq=(1, "episode"), gradient_steps=-1), 1),
        (dict(train_freq=4, gradient_steps=-1), 2),
        (dict(train_freq=4, gradient_steps=0), 1),
    ],
)
def test_update_counts_match_dqn(make_model, options, n_envs):
    options = dict(options, exploration_final_eps=0.05)
    model = make_model(make_vec_env(Counter, n_envs), **options).learn(70)
    reference = make_small_model(make_vec_env(Counter, n_envs), DQN, **options).learn(70)
    for name in ("_n_updates", "num_timesteps", "_episode_num", "exploration_rate"):
        assert getattr(model, name) == getattr(reference, name)


def test_default_replay_ratio_is_independent_of_n_envs():
    single_env_model = DuelingDoubleDQN("MlpPolicy", make_vec_env(RandomEnv, 1), learning_starts=0).learn(256)
    multi_env_model = DuelingDoubleDQN("MlpPolicy", make_vec_env(RandomEnv, 8), learning_starts=0).learn(256)
    assert single_env_model._n_updates == multi_env_model._n_updates > 0


def test_optimize_memory_usage_changes_only_memory(make_model):
    optimized = make_model(optimize_memory_usage=True).learn(40).learn(40)
    reference = make_model(optimize_memory_usage=False).learn(40).learn(40)
    assert_same_weights(optimized, reference)
    assert optimized.replay_buffer.storages[None].pool.n_slots < 110


def test_schedule_progress_is_clamped_at_zero(make_model):
    model = make_model(learning_rate=lambda progress: progress / 100, train_freq=32).learn(40)
    assert model.policy.optimizer.param_groups[0]["lr"] == 0
    assert model.learn(64, lambda *_: model.num_timesteps < 40).policy.optimizer.param_groups[0]["lr"] == 0.005


def test_subclass_with_dqn_train_gets_soft_updates(make_model):
    class TrainOverrideDQN(DuelingDoubleDQN):
        train = DQN.train

    model = make_model(algorithm=TrainOverrideDQN, tau=0.5, learning_rate=0, gradient_steps=2)
    model.q_net.q_net[1].bias.data[:] = 1
    model.q_net_target.q_net[1].bias.data[:] = 0
    model.learn(28)  # trains at the steps 20, 24 and 28
    assert model.q_net_target.q_net[1].bias.unique().tolist() == [1 - 0.5**6]
    assert_trains(make_model(algorithm=TrainOverrideDQN))


def test_overridden_predict_selects_actions(make_model):
    class PredictOverrideDQN(DuelingDoubleDQN):
        def predict(self, observation, state=None, episode_start=None, deterministic=False):
            return np.array([2]), state

    class PredictOverridePolicy(MlpPolicy):
        def _predict(self, obs, deterministic=True):
            return th.full((len(obs),), 0 if deterministic else 2)

    for options in (
        dict(algorithm=PredictOverrideDQN),
        dict(policy=PredictOverridePolicy, exploration_initial_eps=0, exploration_final_eps=0),
    ):
        assert set(assert_trains(make_model(**options)).env.get_attr("actions")[0][16:]) == {2}


def test_callback_can_read_locals_and_modify_weights(make_model):
    class BiasOverwriteCallback(BaseCallback):
        def _on_step(self):
            assert {"new_obs", "rewards", "dones", "infos", "actions", "total_timesteps"} <= self.locals.keys()
            bias = self.model.q_net.q_net[-1].advantage[-1].bias
            bias.data = 1000 * th.eye(3)[self.num_timesteps % 3]
            return True

    model = make_model(exploration_initial_eps=0, exploration_final_eps=0).learn(40, BiasOverwriteCallback())
    assert model.env.get_attr("actions")[0][16:] == [step % 3 for step in range(16, 40)]
    assert all(parameter.grad is not None for parameter in model.q_net.parameters())


def test_set_parameters_copies_optimizer_state(make_model):
    source = make_model().learn(24)
    destination = make_model().learn(24)
    destination.set_parameters(source.get_parameters())
    destination.train(3, 8)
    assert {state["step"].item() for state in source.policy.optimizer.state.values()} == {source._n_updates}


def test_fine_tuning_settings(make_model):
    assert make_model(exploration_fraction=0, exploration_final_eps=0.2).learn(20).exploration_rate == 0.2
    unbounded_model = make_model(learning_rate=None).learn(np.inf, lambda variables, _: variables["self"].num_timesteps < 30)
    assert unbounded_model._n_updates == 3
    for frozen_settings in (dict(learning_rate=0), dict(gradient_steps=0)):
        model = make_model(**frozen_settings)
        before = flatten_state(model.q_net)
        assert flatten_state(model.learn(260).q_net).equal(before)


def test_buffer_subclass_overriding_get_samples_is_used(make_model):
    class RewardOffsetBuffer(PrioritizedReplayBuffer):
        def _get_samples(self, batch_inds, env=None):
            sample = super()._get_samples(batch_inds, env)
            return sample._replace(rewards=sample.rewards + 1000)

    buffer = assert_trains(make_model(make_vec_env(RandomEnv, 2), replay_buffer_class=RewardOffsetBuffer)).replay_buffer
    assert buffer.sampler.max_priority > 500 and buffer.sample(64).weights.min() < 1


def test_subclass_overriding_train_defaults_to_one_step(make_model):
    class TrainOverrideDQN(DuelingDoubleDQN):
        def train(self, gradient_steps, batch_size=100):
            self.sampled_discounts = self.replay_buffer.sample(batch_size).discounts

    assert make_model(Counter(), TrainOverrideDQN).learn(20).sampled_discounts.unique().tolist() == [0.5]


def test_compiled_policy_uses_trained_weights(make_model):
    graphs = []

    def compile_graph(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    th.compiler.reset()
    reference = make_model().learn(48)
    model = make_model()
    model.policy = th.compile(model.policy, backend=compile_graph)
    assert_same_weights(assert_trains(model), reference)
    # The wrapper compiles only calls of the policy itself, which must see the trained weights.
    states = model.replay_buffer.observations[:20, 0]
    assert model.policy(th.as_tensor(states)).tolist() == reference.predict(states, deterministic=True)[0].tolist()
    assert graphs


def test_compiled_q_network_is_used_in_updates(make_model):
    calls = []

    def compile_graph(graph, example_inputs):
        return lambda *inputs: calls.append(th.is_grad_enabled()) or graph.forward(*inputs)

    th.compiler.reset()
    model = make_model()
    model.q_net.compile(backend=compile_graph)
    assert assert_trains(model)._n_updates == sum(calls)


def test_third_party_vec_env_trains(make_model):
    class ThirdPartyVecEnv(VecEnvWrapper):
        def __init__(self):
            wrapped_env = DummyVecEnv([RandomEnv])
            self.venv = SimpleNamespace(
                step_async=wrapped_env.step_async, seed=wrapped_env.seed, get_attr=lambda *_, **__: [None]
            )
            self.class_attributes = {}
            self.wrapped_env = wrapped_env
            VecEnv.__init__(self, 1, wrapped_env.observation_space, wrapped_env.action_space)

        def reset(self):
            return self.wrapped_env.reset()

        def step_wait(self):
            return self.wrapped_env.step_wait()

    assert_trains(make_model(ThirdPartyVecEnv()))


def test_sb3_policy_class_maps_to_dueling_policy():
    assert type(make_small_model(policy=SB3MlpPolicy).policy) is MlpPolicy


@pytest.mark.filterwarnings("ignore:rich is experimental:tqdm.TqdmExperimentalWarning")
def test_callbacks_tensorboard_and_progress_bar(tmp_path):
    model = DuelingDoubleDQN("MlpPolicy", RandomEnv(), learning_starts=10, tensorboard_log=str(tmp_path))
    evaluation = EvalCallback(make_vec_env(RandomEnv), eval_freq=50, best_model_save_path=str(tmp_path), verbose=0)
    model.learn(100, [evaluation, CheckpointCallback(50, str(tmp_path), save_replay_buffer=True)], progress_bar=True)
    assert {"best_model.zip", "rl_model_50_steps.zip", "rl_model_replay_buffer_50_steps.pkl"} < {
        path.name for path in tmp_path.iterdir()
    }
    tags = EventAccumulator(str(tmp_path / "DuelingDoubleDQN_1")).Reload().Tags()["scalars"]
    assert {"train/loss", "train/q_mean", "train/td_error", "train/beta", "train/learning_rate", "eval/mean_reward"} < set(
        tags
    )
