"""Frame storage compared with SB3's buffers, on observations from real wrappers."""

import copy
import pickle
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation
from helpers import IMAGE, RandomEnv, flatten_state, make_small_model, requires_lz4
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecTransposeImage

from sb3_dueling import DuelingDoubleDQN, PrioritizedReplayBuffer
from sb3_dueling.batch import map_arrays, to_numpy
from sb3_dueling.replay import pools
from sb3_dueling.replay.pools import DevicePool, HostPool


def make_image_space(*shape, dtype=np.uint8):
    return spaces.Box(0, 255, shape, dtype)


class RepeatFrameWrapper(gym.ObservationWrapper):
    """Repeats the previous frame with probability 0.7, like a paused game."""

    last_frame = None

    def observation(self, observation):
        if self.last_frame is None or self.np_random.random() < 0.3:
            self.last_frame = observation
        return self.last_frame


def make_envs(space, wrap=lambda env: env):
    return make_vec_env(lambda: wrap(RandomEnv(space)), 2, seed=0)


STREAMS = dict(
    gray=lambda: VecTransposeImage(VecFrameStack(make_envs(make_image_space(16, 18, 1)), 4)),
    color=lambda: VecTransposeImage(VecFrameStack(make_envs(make_image_space(16, 18, 3)), 3)),
    channels_last=lambda: VecFrameStack(make_envs(make_image_space(16, 18, 1)), 4),
    channels_first=lambda: VecFrameStack(make_envs(make_image_space(1, 16, 18)), 4),
    unstacked=lambda: VecTransposeImage(make_envs(make_image_space(16, 18, 3))),
    repeated_frames=lambda: VecFrameStack(make_envs(make_image_space(1, 16, 18), RepeatFrameWrapper), 4),
    floats=lambda: VecFrameStack(make_envs(make_image_space(1, 16, 18, dtype=np.float32)), 2, "first"),
    reset_padding=lambda: make_envs(make_image_space(16, 18), lambda env: FrameStackObservation(env, 4)),
    zero_padding=lambda: make_envs(
        make_image_space(16, 18, 3), lambda env: FrameStackObservation(env, 4, padding_type="zero")
    ),
    custom_padding=lambda: make_envs(
        make_image_space(16, 18), lambda env: FrameStackObservation(env, 4, padding_type=np.ones((16, 18), np.uint8))
    ),
    dict_space=lambda: VecTransposeImage(
        VecFrameStack(make_envs(spaces.Dict(camera=make_image_space(16, 18, 1), speed=make_image_space(2))), 4)
    ),
)


def collect_transitions(env, buffers, n_steps, rng, discontinuity_probability=0.1):
    """Store random transitions. With ``discontinuity_probability``, drop a step or reset the env without a done flag."""
    obs = map_arrays(np.copy, env.reset())
    for _ in range(n_steps):
        actions = rng.integers(2, size=env.num_envs)
        if rng.random() < discontinuity_probability:
            env.step(actions) if rng.random() < 0.5 else env.reset()
        new_obs, rewards, dones, infos = env.step(actions)
        next_obs = map_arrays(np.copy, new_obs)
        for index in dones.nonzero()[0]:
            map_arrays(
                lambda rows, final_obs, index=index: rows.__setitem__(index, final_obs),
                next_obs,
                infos[index]["terminal_observation"],
            )
        for buffer in buffers:
            buffer.add(obs, next_obs, actions, rewards, dones, infos)
        obs = map_arrays(np.copy, new_obs)


def make_buffer_pair(env, size, device="cpu", **options):
    arguments = (size, env.observation_space, env.action_space)
    reference_class = DictReplayBuffer if isinstance(env.observation_space, spaces.Dict) else ReplayBuffer
    return PrioritizedReplayBuffer(*arguments, device, env.num_envs, **options), reference_class(
        *arguments, "cpu", env.num_envs
    )


def assert_same_frames(actual, reference):
    sample = actual.sample(actual.n_stored)  # stratified, so each item once
    rows, columns = np.divmod(sample.indices, actual.n_envs)
    for name in ("observations", "next_observations"):
        map_arrays(np.testing.assert_array_equal, getattr(actual, name), getattr(reference, name))
        expected = map_arrays(lambda array: array[rows, columns], getattr(reference, name))
        map_arrays(np.testing.assert_array_equal, to_numpy(getattr(sample, name)), expected)


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize(
    ("size", "compress"), [(2, False), (16, False), pytest.param(16, True, marks=requires_lz4), (200, False)]
)
def test_stored_stacks_match_observations(stream, size, compress, monkeypatch):
    monkeypatch.setattr(pools, "CHUNK_BYTES", 5000)
    env = STREAMS[stream]()
    rng = np.random.default_rng(size)
    actual, reference = make_buffer_pair(env, size, compress_frames=compress)
    for _ in range(3):
        collect_transitions(env, [actual, reference], 20, rng)
        assert_same_frames(actual, reference)
        actual = pickle.loads(pickle.dumps(actual))


@pytest.mark.parametrize("stream", ["gray", "channels_last", "reset_padding", "custom_padding"])
def test_stack_uses_one_frame_per_step(stream):
    env = STREAMS[stream]()
    actual, _ = make_buffer_pair(env, 100)
    collect_transitions(env, [actual], 500, np.random.default_rng(0), discontinuity_probability=0)
    assert actual.storages[None].pool.n_slots < 100 + 2 * actual.dones.sum() + 30  # an episode's first stack adds one or two


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("stream", "memory_budget", "pool"),
    [("channels_last", 10**6, DevicePool), ("color", 10**6, DevicePool), ("color", 8000, HostPool)],
)
def test_frames_stay_on_device_within_memory_budget(device, stream, memory_budget, pool, monkeypatch):
    monkeypatch.setattr(pools, "get_device_memory_budget", lambda device: memory_budget)
    env = STREAMS[stream]()
    rng = np.random.default_rng(0)
    actual, reference = make_buffer_pair(env, 16, device)
    for n_steps in (1, 30):
        actual.prepare(n_steps)
        assert n_steps > 1 or type(actual.storages[None].pool) is DevicePool
        collect_transitions(env, [actual, reference], n_steps, rng)
        assert_same_frames(actual, reference)
    assert type(actual.storages[None].pool) is pool
    assert_same_frames(pickle.loads(pickle.dumps(actual)), reference)


@pytest.fixture
def large_memory_budget(monkeypatch):
    """Use the CPU as a device with a large memory budget."""
    monkeypatch.setattr(pools, "get_device_memory_budget", lambda device: 10**10)


def get_pool(buffer):
    return buffer.storages[None].pool


def test_device_pool_respects_accelerate_and_run_length(large_memory_budget):
    models = [
        make_small_model(RandomEnv(IMAGE), buffer_size=10**5, accelerate=accelerate).learn(16) for accelerate in (True, False)
    ]
    fast, reference = (model.replay_buffer for model in models)
    assert type(get_pool(fast)) is DevicePool and len(get_pool(fast).frames) < 32
    assert type(get_pool(reference)) is HostPool
    models[0].accelerate = False
    assert type(get_pool(fast)) is HostPool
    np.testing.assert_array_equal(fast.observations[:16], reference.observations[:16])


@pytest.mark.parametrize(("stream", "n_planes"), [("gray", 1), ("color", 3), ("unstacked", 3)])
def test_device_pool_is_sized_by_planes_per_step(large_memory_budget, stream, n_planes):
    env = STREAMS[stream]()
    rng = np.random.default_rng(0)
    actual, _ = make_buffer_pair(env, 1000)
    actual.prepare(10**6)
    assert len(get_pool(actual).frames) < 250
    collect_transitions(env, [actual], 100, rng, discontinuity_probability=0)
    actual.prepare(10**6)
    pool = get_pool(actual)
    collect_transitions(env, [actual], 500, rng, discontinuity_probability=0)
    assert get_pool(actual) is pool and 1000 * n_planes < pool.n_slots <= len(pool.frames) < 1.15 * pool.n_slots


def test_run_exceeding_device_budget_starts_on_host(monkeypatch):
    monkeypatch.setattr(pools, "get_device_memory_budget", lambda device: 999 * 16 * 18)
    actual, _ = make_buffer_pair(STREAMS["gray"](), 1000)
    actual.prepare(1000)
    assert type(get_pool(actual)) is HostPool


@pytest.mark.parametrize(("method", "n_steps_before"), [("__init__", 0), ("__init__", 3), ("write", 3), ("read", 3)])
def test_frames_move_to_host_on_device_out_of_memory(large_memory_budget, method, n_steps_before, monkeypatch):
    def raise_out_of_memory(*arguments):
        raise th.OutOfMemoryError

    monkeypatch.setattr(pools, "CHUNK_BYTES", 7 * 16 * 18)
    env = STREAMS["color"]()
    rng = np.random.default_rng(0)
    actual, reference = make_buffer_pair(env, 60)
    if n_steps_before:
        actual.prepare(60)
        collect_transitions(env, [actual, reference], n_steps_before, rng)
        assert type(get_pool(actual)) is DevicePool
    monkeypatch.setattr(DevicePool, method, raise_out_of_memory)
    actual.prepare(60)
    collect_transitions(env, [actual, reference], 30, rng)
    assert_same_frames(actual, reference)
    assert type(get_pool(actual)) is HostPool


def test_device_pool_is_saved_in_chunks(large_memory_budget, tmp_path, monkeypatch):
    monkeypatch.setattr(pools, "CHUNK_BYTES", 16 * 84 * 84)
    model = make_small_model(RandomEnv(make_image_space(1, 84, 84)), learning_starts=1000).learn(500)
    buffer = model.replay_buffer
    tracemalloc.start()
    model.save_replay_buffer(tmp_path / "buffer.pkl")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    saved = (tmp_path / "buffer.pkl").read_bytes()
    assert type(get_pool(buffer)) is DevicePool and peak < 0.25 * len(saved) and b"sb3_dueling.replay.pools" not in saved
    expected = np.array(buffer.observations)
    for restored in (pickle.loads(saved), pickle.loads(pickle.dumps(buffer, 4)), copy.copy(buffer)):
        assert type(get_pool(restored)) is HostPool
        assert np.array_equal(restored.observations, expected)
    buffer.resize(100)
    assert np.array_equal(buffer.observations, expected[-100:])


def test_observations_support_numpy_indexing():
    env = STREAMS["gray"]()
    actual, reference = make_buffer_pair(env, 20)
    collect_transitions(env, [actual, reference], 8, np.random.default_rng(0))
    for index in (
        3,
        -1,
        np.s_[:5],
        [1, 2],
        np.s_[2, 1],
        np.s_[[1, 2], [0, 1]],
        np.s_[3, 1, 2],
        np.s_[:4, 0, -1, 2:5],
        np.s_[..., 0],
        np.s_[1, ..., 2],
    ):
        np.testing.assert_array_equal(actual.observations[index], reference.observations[index])
    with pytest.raises(ValueError, match="read-only"):
        actual.observations[0][0] = 1


def test_saving_writes_only_filled_slots_without_copying(tmp_path):
    env = VecFrameStack(make_envs(make_image_space(1, 84, 84)), 4)
    actual = PrioritizedReplayBuffer(1_000_000, env.observation_space, env.action_space, "cpu", 2)
    collect_transitions(env, [actual], 400, np.random.default_rng(0), discontinuity_probability=0)
    tracemalloc.start()
    with (tmp_path / "buffer").open("wb") as file:
        pickle.dump(actual, file, protocol=pickle.HIGHEST_PROTOCOL)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.1 * (tmp_path / "buffer").stat().st_size < 0.1 * 800 * 7056 * 1.3


@pytest.mark.parametrize("compress", [False, True])
@requires_lz4
def test_loaded_buffer_uses_model_compression(compress, tmp_path):
    saved, loading_model = (
        make_small_model(RandomEnv(IMAGE), compress_frames=enabled, learning_starts=99) for enabled in (not compress, compress)
    )
    saved.learn(8).save_replay_buffer(tmp_path / "buffer")
    loading_model.load_replay_buffer(tmp_path / "buffer")
    assert (get_pool(loading_model.replay_buffer).host_bytes_per_frame != 36 * 36) == compress
    np.testing.assert_array_equal(loading_model.replay_buffer.observations, saved.replay_buffer.observations)


def test_atari_frames_with_life_loss_match_reference():
    gym.register_envs(pytest.importorskip("ale_py"))
    env = VecTransposeImage(VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", seed=0), 4))
    actual, reference = make_buffer_pair(env, 100)
    collect_transitions(env, [actual, reference], 200, np.random.default_rng(0), discontinuity_probability=0.02)
    assert reference.dones.any()
    assert_same_frames(actual, reference)


def test_default_cnn_trains_on_pong():
    gym.register_envs(pytest.importorskip("ale_py"))
    model = DuelingDoubleDQN("CnnPolicy", VecFrameStack(make_atari_env("PongNoFrameskip-v4"), 4), learning_starts=40, seed=0)
    initial_weights = flatten_state(model.q_net)
    trained_weights = flatten_state(model.learn(52).q_net)
    assert trained_weights.isfinite().all() and not th.equal(initial_weights, trained_weights)


def test_a_model_with_compressed_frames_predicts_without_storage(tmp_path):
    make_small_model(RandomEnv(IMAGE), compress_frames=True).save(tmp_path / "model")
    model = DuelingDoubleDQN.load(tmp_path / "model")
    model.predict(IMAGE.sample())
    assert model.replay_buffer.compress_frames and "storages" not in vars(model.replay_buffer)
