import copy
import inspect
import re

import numpy as np
import pytest
from gymnasium import spaces
from helpers import IMAGE, Counter, RandomEnv, assert_same_weights, flatten_state, make_small_model
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dueling import DuelingDoubleDQN, config

INVALID_VALUES = dict(
    learning_rate=[-1, "fast", np.nan],
    buffer_size=[0, 10.5, True],
    learning_starts=[-1],
    batch_size=[0, "32,5"],
    tau=[-0.1, 1.5],
    gamma=[1.1, [0.9]],
    train_freq=[0, (1, "epoch"), 1.5],
    gradient_steps=[-2],
    replay_buffer_class=["ReplayBuffer"],
    replay_buffer_kwargs=[dict(alpha=1), dict(typo=1), "dict()"],
    optimize_memory_usage=["False"],
    n_steps=[0],
    target_update_interval=[0],
    exploration_fraction=[-0.1],
    exploration_initial_eps=[2],
    exploration_final_eps=[-1],
    exploration_max_hold=[0, 10**9],
    max_grad_norm=[0],
    stats_window_size=[0],
    seed=[-1],
    td_target=["Double", True],
    exploration_round_robin=["yes", 2],
    advantage_learning=[-0.1, 1, True],
    loss=["l1"],
    prioritized_replay=["no", 0.6],
    prioritized_replay_alpha=[-1],
    prioritized_replay_beta0=[1.5, "lin_0.4"],
    prioritized_replay_eps=[np.inf],
    compress_frames=[True],
    bfloat16=["yes"],
    use_masking=[2],
    accelerate=["auto"],
    learning_rate_decay=["linear"],
    max_buffer_size=[0, 1],
)


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.zip"
    make_small_model().save(path)
    return path


@pytest.mark.parametrize(("name", "value"), [(name, value) for name, values in INVALID_VALUES.items() for value in values])
def test_constructor_and_load_reject_invalid_setting(name, value, model_path):
    message = re.escape(f"`{name}={value!r}` is not allowed: it must be ")
    with pytest.raises(ValueError, match=message):
        make_small_model(**{name: value})
    with pytest.raises(ValueError, match=message):
        DuelingDoubleDQN.load(model_path, **{name: value})


def test_every_setting_is_validated():
    unchecked = {"policy", "env", "tensorboard_log", "verbose", "device", "_init_setup_model"}
    assert inspect.signature(DuelingDoubleDQN).parameters.keys() - set(config.SETTINGS) == unchecked


@pytest.mark.parametrize(
    "policy_kwargs",
    [dict(dueling="avg"), dict(stream_arch=64), dict(net_arch=dict(qf=[4])), dict(layer_norm="no"), dict(duelling="max")],
)
def test_invalid_policy_kwargs_are_rejected(policy_kwargs):
    with pytest.raises(ValueError, match=next(iter(policy_kwargs))):
        make_small_model(policy_kwargs=policy_kwargs)


def test_load_rejects_unknown_setting(model_path):
    with pytest.raises(ValueError, match=r"gama=0\.9.*gamma"):
        DuelingDoubleDQN.load(model_path, gama=0.9)


def test_numeric_strings_give_same_run_as_numbers():
    canonical = make_small_model(tau=0.005, buffer_size=100, learning_rate=0.001, train_freq=(2, "step"), batch_size=8)
    string_valued = make_small_model(
        tau="5e-3", buffer_size=1e2, learning_rate="1e-3", train_freq=[2.0, "step"], batch_size="8"
    )
    assert_same_weights(canonical.learn(60), string_valued.learn(60))


def test_prioritized_replay_requires_prioritized_buffer():
    with pytest.raises(ValueError, match=r"prioritized_replay=True.*ReplayBuffer"):
        make_small_model(replay_buffer_class=ReplayBuffer, prioritized_replay=True)


def test_policy_without_dueling_head_is_rejected():
    with pytest.raises(ValueError, match="subclass of those in sb3_dueling"):
        make_small_model(policy=type("Stock", (DQNPolicy,), {}))


class NonFiniteEnv(Counter):
    def __init__(self, source):
        super().__init__(6, lambda episode, step: np.inf if source == "reward" and episode == 4 else 0.0)
        self.non_finite_state = dict(observation=402, final=406, first=100).get(source)

    def observe(self):
        state = super().observe()
        return state * np.nan if state == self.non_finite_state else state


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("source", ["observation", "final", "first", "reward"])
def test_learn_rejects_non_finite_env_output(source, normalize):
    env = DummyVecEnv([Counter, lambda: NonFiniteEnv(source)])
    model = make_small_model(VecNormalize(env) if normalize else env)
    with (
        np.errstate(all="ignore"),
        pytest.raises(ValueError, match=f"Env 1 returned a non-finite {source.replace('first', 'obs')}"),
    ):
        model.learn(100)
    buffer = model.replay_buffer
    for values in (buffer.observations, buffer.next_observations, buffer.rewards, flatten_state(model.policy).numpy()):
        assert np.isfinite(values).all()


@pytest.mark.parametrize(
    ("space", "size"), [(RandomEnv().observation_space, 10**13), (spaces.Box(0, 255, (1, 600, 600), np.uint8), 10**8)]
)
def test_learn_rejects_buffer_larger_than_memory(space, size):
    model = make_small_model(RandomEnv(space), buffer_size=size, policy_kwargs=dict(net_arch=[]))
    with pytest.raises(MemoryError, match=r"needs [\d,.]+ GB.*Lower `buffer_size`"):
        model.learn(size)
    assert model.num_timesteps == 0


def test_continuous_actions_are_rejected():
    with pytest.raises(ValueError, match=r"Discrete.*DiscretizeAction"):
        make_small_model(RandomEnv(action_space=spaces.Box(-1, 1, (1,))))


def test_vec_normalize_must_be_outermost_wrapper():
    with pytest.raises(ValueError, match="outermost"):
        make_small_model(VecFrameStack(VecNormalize(DummyVecEnv([RandomEnv])), 2)).learn(10)
    assert make_small_model(VecNormalize(VecFrameStack(DummyVecEnv([RandomEnv]), 2))).learn(40)._n_updates


def test_constructor_does_not_mutate_arguments():
    policy_kwargs = dict(normalize_images=False, features_extractor_kwargs={}, optimizer_kwargs=dict(eps=1e-4))
    buffer_kwargs = dict(handle_timeout_termination=False)
    before = copy.deepcopy(policy_kwargs)
    model = DuelingDoubleDQN("CnnPolicy", RandomEnv(IMAGE), policy_kwargs=policy_kwargs, replay_buffer_kwargs=buffer_kwargs)
    assert not model.replay_buffer.handle_timeout_termination
    assert (policy_kwargs, buffer_kwargs) == (before, dict(handle_timeout_termination=False))


def test_signature_starts_with_dqn_parameters():
    dqn_parameters = list(inspect.signature(DQN).parameters)
    assert list(inspect.signature(DuelingDoubleDQN).parameters)[: len(dqn_parameters)] == dqn_parameters
