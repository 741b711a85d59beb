import copy
from functools import partial
from itertools import chain

import gymnasium as gym
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import vector as vector_wrappers
from helpers import SCALAR, SPACES, VECTOR, Counter, RandomEnv, assert_same_weights, get_policy_name, make_small_model
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnvWrapper, VecFrameStack, VecNormalize

from sb3_dueling import DuelingDoubleDQN, ResumableCheckpointCallback, resume
from sb3_dueling.evaluation import GreedyEvaluator, evaluate_overestimation
from sb3_dueling.vec_envs import GymnasiumVecEnv, patch_vec_env

NEXT_STEP = AutoresetMode.NEXT_STEP
SAME_STEP = AutoresetMode.SAME_STEP
parametrize_autoreset_mode = pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.name)
# Forked workers need not import torch. They only step envs, so they take no lock that another thread may hold.
pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
make_async_env = partial(AsyncVectorEnv, context="fork")
make_subproc_env = partial(SubprocVecEnv, start_method="fork")


def make_model(env, **settings):
    space = env.single_observation_space if isinstance(env, VectorEnv) else env.observation_space
    return make_small_model(env, **dict(policy=get_policy_name(space), n_steps=3, train_freq=1) | settings)


@pytest.mark.parametrize("space", [*SPACES.values(), spaces.Tuple([VECTOR, spaces.Discrete(2)])], ids=[*SPACES, "tuple"])
def test_patch_vec_env_preserves_results(space):
    patched, reference = (DummyVecEnv([lambda: RandomEnv(space)] * 2) for _ in range(2))
    patched.seed(0)
    reference.seed(0)
    with patch_vec_env(patched), patch_vec_env(patched):
        clone = copy.deepcopy(patched)
        runs = [[env.reset(), *(env.step([0, 1]) for _ in range(9))] for env in (reference, patched, clone)]
    for run in runs[1:]:
        np.testing.assert_equal(run, runs[0])
        assert type(run[0]) is type(runs[0][0])
    assert {name: type(value) for name, value in vars(patched).items()} == {
        name: type(value) for name, value in vars(reference).items()
    }


# Gymnasium's vector envs


class RecordingEnv(Counter):
    """Records each step that it takes. States are unique, and episodes cycle through lengths and end flags."""

    action_space = spaces.Discrete(3)

    def __init__(self, rank=0, use_dict=False):
        super().__init__(first_episode=1 + 1000 * rank)
        self.rank = rank
        self.transitions = []
        self.episodes = []
        if use_dict:
            self.observation_space = spaces.Dict(state=SCALAR, step=spaces.Discrete(6))

    def get_state(self):
        return 100 * self.episode + self.steps

    def observe(self):
        state = super().observe()
        return dict(state=state, step=self.steps) if isinstance(self.observation_space, spaces.Dict) else state

    def step(self, action):
        state = self.get_state()
        self.steps = self.steps + 1
        reward = float(self.steps + action)
        done = self.steps == 1 + (self.episode + self.rank) % 5
        # Both flags at once are a termination.
        terminated = done and self.episode % 3 != 0
        truncated = done and self.episode % 3 != 1
        self.transitions.append((state, int(action), reward, terminated, done))
        if done:
            self.episodes.append((sum(entry[2] for entry in self.transitions[-self.steps :]), self.steps))
        return self.observe(), reward, terminated, truncated, {"step": self.steps}


def get_legal_actions(state):
    return np.arange(3) != np.asarray(state, int)[..., None] % 3


class MaskedRecordingEnv(RecordingEnv):
    def action_masks(self):
        return get_legal_actions(self.get_state())

    def step(self, action):
        assert self.action_masks()[action], "an illegal action"
        return super().step(action)


def make_recording_envs(mode=NEXT_STEP, factory=SyncVectorEnv, env_class=RecordingEnv, **options):
    return factory([partial(env_class, rank, **options) for rank in range(3)], autoreset_mode=mode)


def compute_expected_windows(env):
    """Map each first state to the action, return, last state, discount and termination of each window of up to three steps."""
    steps = {entry[0]: entry[1:] for transitions in env.unwrapped.get_attr("transitions") for entry in transitions}
    windows = {}
    for first in steps:
        state = first
        total = 0
        discount = 1
        while state in steps and state < first + 3:
            _, reward, terminated, _ = steps[state]
            state += 1
            total += discount * reward
            discount /= 2
        windows[first] = (steps[first][0], total, state, discount, terminated)
    return windows


def sample_windows(model, get_state=lambda observations: observations):
    """Return the windows in the format of ``compute_expected_windows``, from a sample that covers the buffer."""
    sample = model.replay_buffer.sample(5000)
    fields = get_state(sample.observations), sample.actions, sample.rewards, get_state(sample.next_observations)
    rows = np.hstack([*fields, sample.discounts, sample.dones]).tolist()
    return {row[0]: tuple(row[1:]) for row in rows}, sample


def make_uniform_model(env, **settings):
    """Use equal priorities, so that every transition is sampled."""
    return make_model(env, prioritized_replay_alpha=0, **settings)


@parametrize_autoreset_mode
@pytest.mark.parametrize(
    "factory", [SyncVectorEnv, make_async_env, partial(make_async_env, shared_memory=False)], ids=["sync", "async", "piped"]
)
@pytest.mark.parametrize(("prioritized", "use_dict"), [(True, False), (False, True)])
def test_buffer_matches_env_transitions(mode, factory, prioritized, use_dict):
    env = make_recording_envs(mode, factory, MaskedRecordingEnv, use_dict=use_dict)
    model = make_uniform_model(env, prioritized_replay=prioritized)
    for n_steps in range(3, 21, 3):  # so that calls end at every stage of an episode
        model.learn(99, lambda *_, stop=n_steps: model.num_timesteps < stop)
        model.learn(6, reset_num_timesteps=False)
    windows, sample = sample_windows(model, lambda observations: observations["state"] if use_dict else observations)
    assert windows == compute_expected_windows(env) and model._n_updates
    states = (sample.next_observations["state"] if use_dict else sample.next_observations).numpy()[:, 0]
    is_non_terminal = sample.dones.numpy()[:, 0] == 0
    np.testing.assert_array_equal(sample.next_masks[is_non_terminal], get_legal_actions(states)[is_non_terminal])
    if use_dict:
        np.testing.assert_array_equal(sample.next_observations["step"][:, 0], states % 100)
    env.close()


@pytest.mark.parametrize("prioritized", [True, False])
def test_reset_steps_stay_excluded_after_wraparound_load_and_priority_change(prioritized, tmp_path):
    env = make_recording_envs()
    model = make_uniform_model(env, buffer_size=30, prioritized_replay=prioritized).learn(105)
    before, _ = sample_windows(model)
    assert 15 < len(before) < 30 and before.items() <= compute_expected_windows(env).items()
    model.save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    assert sample_windows(model)[0] == before
    model.prioritized_replay = not prioritized
    assert sample_windows(model)[0] == before


@parametrize_autoreset_mode
@pytest.mark.parametrize("recorder", ["none", "monitor", "vector", "as_list"])
def test_episode_statistics_and_infos(mode, recorder):
    env = make_recording_envs(
        mode, env_class=(lambda rank: Monitor(RecordingEnv(rank))) if recorder == "monitor" else RecordingEnv
    )
    wrappers = dict(vector=vector_wrappers.RecordEpisodeStatistics, as_list=vector_wrappers.DictInfoToList)
    ends = []

    def record_episode_ends(variables, _):
        for done, info in zip(variables["dones"], variables["infos"], strict=True):
            assert ("terminal_observation" in info) == done >= info["TimeLimit.truncated"]
            ends.extend([(info["step"], info["episode"]["l"])] if done else [])
        return True

    model = (
        make_model(wrappers.get(recorder, lambda env: env)(env))
        .learn(21, record_episode_ends)
        .learn(60, record_episode_ends, reset_num_timesteps=False)
    )
    expected = sorted(chain(*env.get_attr("episodes")))
    assert sorted((stats["r"], stats["l"]) for stats in model.ep_info_buffer) == expected
    assert sorted(ends) == sorted((length, length) for _, length in expected) and model._episode_num == len(expected)


@parametrize_autoreset_mode
@pytest.mark.parametrize("recorder", [Monitor, gym.wrappers.RecordEpisodeStatistics])
def test_inner_recorder_defines_episodes(mode, recorder):
    class EpisodicLifeWrapper(gym.Wrapper):
        def reset(self, **options):
            return (self.unwrapped.observe(), {}) if getattr(self.unwrapped, "steps", 0) % 6 else self.env.reset(**options)

        def step(self, action):
            observation, reward, _, truncated, info = self.env.step(action)
            return observation, reward, self.unwrapped.steps % 2 == 0, truncated, info

    model = make_model(SyncVectorEnv([lambda: EpisodicLifeWrapper(recorder(Counter(6)))], autoreset_mode=mode)).learn(20)
    assert {stats["l"] for stats in model.ep_info_buffer} == {6}


@parametrize_autoreset_mode
def test_evaluation_on_training_env_between_learn_calls(mode):
    env = make_recording_envs(mode)
    model = make_uniform_model(env).learn(21)
    trained = compute_expected_windows(env)
    counts = [len(each) for each in env.get_attr("episodes")]
    results = evaluate_policy(model, model.get_env(), 6, return_episode_rewards=True)
    expected = [episode for each, n in zip(env.get_attr("episodes"), counts, strict=True) for episode in each[n : n + 2]]
    assert sorted(zip(*results, strict=True)) == sorted(expected)
    env.set_attr("transitions", [[], [], []])
    assert sample_windows(model.learn(21, reset_num_timesteps=False))[0] == trained | compute_expected_windows(env)


@parametrize_autoreset_mode
def test_load_and_set_env(mode, tmp_path):
    make_uniform_model(RecordingEnv()).learn(20).save(tmp_path / "model")
    env = make_recording_envs(mode)
    other = make_recording_envs(mode, env_class=lambda rank: RecordingEnv(rank + 3))
    model = DuelingDoubleDQN.load(tmp_path / "model", env).learn(30, reset_num_timesteps=False)
    model.set_env(other)
    assert sample_windows(model.learn(30, reset_num_timesteps=False))[0] == compute_expected_windows(
        env
    ) | compute_expected_windows(other)


@parametrize_autoreset_mode
def test_resume_with_vector_env(mode, tmp_path):
    env = make_recording_envs(mode)
    other = make_recording_envs(mode, env_class=lambda rank: RecordingEnv(rank + 3))
    stop = ConvertCallback(lambda variables, _: variables["self"].num_timesteps < 30)
    make_uniform_model(env).learn(60, [ResumableCheckpointCallback(30, tmp_path), stop])
    assert sample_windows(resume(tmp_path, other))[0] == compute_expected_windows(env) | compute_expected_windows(other)


def test_greedy_player_excludes_reset_step():
    env = GymnasiumVecEnv(SyncVectorEnv([partial(Counter, 3)] * 2))
    assert [len(episode.actions) for episode in GreedyEvaluator(make_model(env), env).run_episodes(4, 10)] == [3] * 4


def test_evaluate_overestimation_restores_time_limits():
    model = make_model(gym.make_vec("CartPole-v1", 2, vectorization_mode="sync"))
    evaluate_overestimation(model, model.get_env(), 2, max_steps=50)
    assert model.get_env().get_attr("_max_episode_steps") == [500, 500]


@parametrize_autoreset_mode
def test_vec_normalize_wraps_adapter(mode):
    env = make_recording_envs(mode)
    model = make_uniform_model(VecNormalize(GymnasiumVecEnv(env), clip_obs=1e6)).learn(60)
    assert sample_windows(model, lambda observations: observations.round())[0] == compute_expected_windows(env)


@pytest.mark.parametrize("mode", [NEXT_STEP, AutoresetMode.DISABLED])
def test_gymnasium_vector_wrappers(mode):
    env = vector_wrappers.TransformObservation(make_recording_envs(mode, env_class=MaskedRecordingEnv), np.negative)
    model = make_uniform_model(vector_wrappers.TransformReward(env, lambda rewards: rewards * 2)).learn(60)
    expected = {state: (action, 2 * total, *rest) for state, (action, total, *rest) in compute_expected_windows(env).items()}
    assert sample_windows(model, lambda observations: -observations)[0] == expected


def test_vec_frame_stack_requires_same_step_autoreset():
    with pytest.raises(ValueError, match=r"VecFrameStack.*SAME_STEP"):
        make_model(VecFrameStack(GymnasiumVecEnv(make_recording_envs()), 2)).learn(30)
    stacks = (
        make_model(VecFrameStack(GymnasiumVecEnv(make_recording_envs(SAME_STEP)), 2)).learn(30).replay_buffer.observations[:10]
    )
    np.testing.assert_array_equal(stacks[..., 0], np.where(stacks[..., 1] % 100, stacks[..., 1] - 1, 0))


def test_sb3_buffer_requires_same_step_autoreset():
    with pytest.raises(ValueError, match=r"ReplayBuffer.*SAME_STEP"):
        make_model(make_recording_envs(), replay_buffer_class=ReplayBuffer, n_steps=1).learn(30)


def test_vectorized_cartpole():
    model = make_model(gym.make_vec("CartPole-v1", 64, max_episode_steps=15), buffer_size=2048, n_steps=1).learn(2048)
    sample = model.replay_buffer.sample(2000)
    current = sample.observations.numpy()
    following = sample.next_observations.numpy()
    np.testing.assert_allclose(following[:, ::2], current[:, ::2] + 0.02 * current[:, 1::2], atol=1e-6)  # Euler integration
    np.testing.assert_array_equal(sample.dones[:, 0], np.abs(following[:, 2]) > np.radians(12))
    assert sample.rewards.min() == 1 and all(stats["r"] == stats["l"] for stats in model.ep_info_buffer)
    assert max(stats["l"] for stats in model.ep_info_buffer) == 15


def test_seed_is_reproducible():
    first, same, other = (
        make_model(gym.make_vec("CartPole-v1", 4), seed=seed).learn(80) for seed in (2**32 - 1, 2**32 - 1, 1)
    )
    assert_same_weights(first, same)
    assert not np.array_equal(first.replay_buffer.observations[0], other.replay_buffer.observations[0])
    adapted, reference = (make_model(factory([RandomEnv] * 2), seed=7).learn(2) for factory in (SyncVectorEnv, DummyVecEnv))
    np.testing.assert_array_equal(adapted.replay_buffer.observations[0], reference.replay_buffer.observations[0])


class NativeVectorEnv(VectorEnv):
    """Returns complete batches in reused arrays, with a nonzero reward for a reset step."""

    def __init__(self, mode):
        self.inner = make_recording_envs(mode, env_class=MaskedRecordingEnv)
        self.metadata = {"autoreset_mode": mode}
        self.num_envs = 3
        self.single_observation_space = SCALAR
        self.single_action_space = RecordingEnv.action_space
        self.observation_space = self.inner.observation_space
        self.inner.copy = False

    def reset(self, **options):
        return self.inner.reset(**options)

    def step(self, actions):
        observations, rewards, terminated, truncated, _ = self.inner.step(actions)
        return observations, np.where(rewards, rewards, 99), terminated, truncated, {"level": "one"}

    def action_masks(self):
        return np.stack(self.inner.call("action_masks"))


@pytest.mark.parametrize("mode", [NEXT_STEP, AutoresetMode.DISABLED])
def test_native_env_with_masks(mode):
    env = NativeVectorEnv(mode)
    model = make_uniform_model(env).learn(60)
    windows, sample = sample_windows(model)
    assert windows == compute_expected_windows(env.inner)
    is_non_terminal = sample.dones[:, 0] == 0
    np.testing.assert_array_equal(
        sample.next_masks[is_non_terminal], get_legal_actions(sample.next_observations[is_non_terminal, 0].numpy())
    )
    assert sorted((stats["r"], stats["l"]) for stats in model.ep_info_buffer) == sorted(chain(*env.inner.get_attr("episodes")))


def test_same_step_env_without_final_obs_is_rejected():
    with pytest.raises(ValueError, match="final_obs"):
        make_uniform_model(NativeVectorEnv(SAME_STEP)).learn(60)


@pytest.mark.parametrize("factory", [SyncVectorEnv, make_async_env], ids=["sync", "async"])
def test_attributes_and_methods(factory):
    env = GymnasiumVecEnv(make_recording_envs(factory=factory))
    env.reset()
    env.set_attr("steps", 7)
    assert env.env_method("get_state") == [107, 100107, 200107] and env.get_attr("rank", [2, 1]) == [2, 1]
    with pytest.raises(AttributeError, match="missing"):
        env.get_attr("missing")
    with pytest.raises(ValueError, match="single envs"):
        env.set_attr("steps", 0, indices=1)
    env.close()
    assert env.env.closed


@pytest.mark.parametrize("mode", [NEXT_STEP, SAME_STEP])
def test_ale_vector_env(mode):
    options = dict(num_threads=1, img_height=36, img_width=36, max_num_frames_per_episode=40, noop_max=0, use_fire_reset=False)
    env = AtariVectorEnv("pong", 2, autoreset_mode=mode, **options)
    model = make_model(env, policy="CnnPolicy", n_steps=1, gradient_steps=0, learning_starts=99, seed=2**32 - 1)
    sample = model.learn(20).learn(50).replay_buffer.sample(200)
    # Each stack follows from the one before, the last of an episode included.
    np.testing.assert_array_equal(sample.observations[:, 1:], sample.next_observations[:, :-1])
    assert [stats["l"] for stats in model.ep_info_buffer] == [10] * 4 and not sample.dones.any()


def test_partial_batch_env_is_rejected():
    with pytest.raises(ValueError, match="batch_size"):
        GymnasiumVecEnv(AtariVectorEnv("pong", 2, batch_size=1, num_threads=1)).reset()


# Integer spaces

BYTE_SPACE = spaces.Box(0, 255, (1,), np.uint8)
VEC_ENV_FACTORIES = dict(
    dummy=DummyVecEnv,
    subclass=type("Subclass", (DummyVecEnv,), {}),
    subproc=make_subproc_env,
    stacked=lambda envs: VecFrameStack(make_subproc_env(envs), 2),
    normalized=lambda envs: VecNormalize(DummyVecEnv(envs)),
    sync=partial(SyncVectorEnv, autoreset_mode=SAME_STEP),
    shared_memory=make_async_env,
)


class WrongDtypeEnv(Counter):
    """Observes its step count as a float, or ``value`` at ``when``: (episode, step)."""

    def __init__(self, space=BYTE_SPACE, value=None, when=None):
        super().__init__(3, time_limit=True)
        self.observation_space = space
        self.value = value
        self.when = when

    def observe(self):
        value = self.value if (self.episode, self.steps) == self.when else float(self.steps)
        if isinstance(self.observation_space, spaces.Dict):
            return dict(real=np.array([0.5], np.float32), integer=np.array([value]))
        return np.full(self.observation_space.shape, value)


@pytest.mark.filterwarnings("ignore:.*ERROR")  # Gymnasium logs a worker's error as a warning
@pytest.mark.parametrize("factory", VEC_ENV_FACTORIES)
@pytest.mark.parametrize("when", [(1, 0), (1, 1), (1, 3), (2, 0)], ids=["first_reset", "step", "final", "reset"])
def test_fraction_in_integer_space_is_rejected(factory, when):
    env = VEC_ENV_FACTORIES[factory]([partial(WrongDtypeEnv, value=0.5, when=when)])
    with pytest.raises(ValueError, match=r"returned 0.5 in an observation, .* dtype uint8, which casts it to 0"):
        make_model(env).learn(8)
    env.close()


@pytest.mark.parametrize("factory", VEC_ENV_FACTORIES)
def test_integral_floats_are_stored(factory):
    env = VEC_ENV_FACTORIES[factory]([WrongDtypeEnv])
    buffer = make_model(env).learn(3).replay_buffer
    env.close()
    assert buffer.next_observations[:3, 0, -1].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (BYTE_SPACE, 256, "256 .* uint8"),
        (BYTE_SPACE, -1, "-1 .* uint8"),
        (BYTE_SPACE, np.nan, "nan .* uint8"),
        (spaces.Box(-9, 9, (1,), np.int8), 200, "200 .* int8"),
        (spaces.Box(0, 9, (1,), np.int64), np.inf, "inf .* int64"),
        (spaces.Discrete(4), 1.5, "1.5 .* int64"),
        (spaces.MultiDiscrete([4, 4]), 1.5, "1.5 .* int64"),
        (spaces.MultiBinary(2), 0.5, "0.5 .* int8"),
        (spaces.Box(0, 1, (1,), bool), 0.5, "0.5 .* bool"),
        (spaces.Dict(real=SCALAR, integer=BYTE_SPACE), 0.25, r"0.25 .*key 'integer'.* uint8"),
    ],
)
@pytest.mark.parametrize("factory", ["dummy", "sync"])
def test_lossy_observation_cast_is_rejected(space, value, message, factory):
    with pytest.raises(ValueError, match=message):
        make_model(VEC_ENV_FACTORIES[factory]([partial(WrongDtypeEnv, space, value, (1, 1))])).learn(8)


def test_scaling_wrapper_with_integer_space_is_rejected():
    class HalvingWrapper(VecEnvWrapper):
        def reset(self):
            return self.venv.reset() / 2

        def step_wait(self):
            observations, *others = self.venv.step_wait()
            return observations / 2, *others

    halving = vector_wrappers.TransformObservation(SyncVectorEnv([WrongDtypeEnv]), lambda observations: observations / 2)
    for env in (HalvingWrapper(DummyVecEnv([WrongDtypeEnv])), halving):
        with pytest.raises(ValueError, match=r"0\.5 .* uint8"):
            make_model(env).learn(8)


# SuperSuit


class FakeConcatVecEnv(VectorEnv):
    """Like SuperSuit's ConcatVecEnv: the spaces of one agent, flags as bytes, and a list of infos."""

    observation_space = SCALAR
    action_space = Counter.action_space
    num_envs = 2

    def __init__(self):
        self.games = [Counter(3, time_limit=True), Counter(3)]

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        steps = [game.step(action)[:4] for game, action in zip(self.games, self.actions, strict=True)]
        observations, rewards, terminated, truncated = map(np.array, zip(*steps, strict=True))
        infos = [{}, {}]
        if terminated.any():
            infos = [{"terminal_observation": each} for each in observations]
            (observations, _) = self.reset()
        return observations, rewards, terminated.astype(np.uint8), truncated.astype(np.uint8), infos

    def reset(self, seed=None):
        if seed is not None:
            self.first_seed = seed
        return np.stack([game.reset()[0] for game in self.games]), [{}, {}]


class FakeSB3Wrapper(VecEnvWrapper):
    def __init__(self):
        self.venv = FakeConcatVecEnv()
        self.class_attributes = {}
        self.render_mode = None
        self.observation_space = SCALAR
        self.action_space = Counter.action_space
        self.num_envs = 2

    def reset(self):
        return self.venv.reset()[0]

    def step_wait(self):
        observations, rewards, terminated, truncated, infos = self.venv.step_wait()
        return observations, rewards, terminated | truncated, infos


def test_supersuit_truncation_is_not_termination():
    buffer = make_model(FakeSB3Wrapper(), seed=None).learn(12).replay_buffer
    assert buffer.dones[:6].T.tolist() == [[0, 0, 1] * 2] * 2
    assert buffer.timeouts[:6].T.tolist() == [[0, 0, 1] * 2, [0] * 6]
    assert buffer.next_observations[2, :, 0].tolist() == [103, 103]


def test_seed_reaches_supersuit_env():
    env = FakeSB3Wrapper()
    make_model(env, seed=7).learn(12)
    assert env.venv.first_seed == 7


def test_supersuit_gymnasium_base_class_is_rejected():
    with pytest.raises(ValueError, match="base_class='stable_baselines3'"):
        DuelingDoubleDQN("MlpPolicy", FakeConcatVecEnv())


@pytest.mark.parametrize("options", [{}, dict(reward_clipping=False)])
def test_evaluation_warns_about_clipped_ale_score(options, recwarn):
    class FirePolicy:
        def predict(self, observations, **kwargs):
            return np.ones(len(observations), np.int64), None

    env = GymnasiumVecEnv(gym.make_vec("ALE/SpaceInvaders-v5", num_threads=1, max_num_frames_per_episode=800, **options))
    env.seed(0)
    score, _ = evaluate_policy(FirePolicy(), env, 1)
    has_warned = any("Monitor" in str(warning.message) for warning in recwarn)
    assert has_warned == (not options)
    assert has_warned or (score > 0 and score % 5 == 0)  # each invader scores a multiple of 5


def test_reward_wrapper_without_monitor_is_not_reported_as_monitored():
    def make_env(*wrappers):
        return gym.make_vec("CartPole-v1", 1, "sync", wrappers=wrappers)

    def clip_rewards(env):
        return gym.wrappers.ClipReward(env, 0, 0.5)

    envs = [make_env(), make_env(Monitor, clip_rewards), make_env(clip_rewards), gym.wrappers.vector.ClipReward(make_env(), 0)]
    assert [GymnasiumVecEnv(env).env_is_wrapped(Monitor)[0] for env in envs] == [True, True, False, False]
