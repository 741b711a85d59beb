"""The memory check and the default buffer's capacity. The tests simulate cgroups with temporary files."""

import sys

import numpy as np
import psutil
import pytest
from gymnasium import spaces
from helpers import IMAGE, VECTOR, RandomEnv, make_small_model, requires_lz4
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env

from sb3_dueling import config
from sb3_dueling.algorithm import buffers
from sb3_dueling.replay import memory

MB = 10**6
LARGE = spaces.Box(-1, 1, (1000,), np.float32)  # 8 kB a step
COLOR_IMAGE = spaces.Box(0, 255, (3, 36, 36), np.uint8)


@pytest.fixture
def set_cgroup_limit(tmp_path, monkeypatch):
    """Simulate a process in the cgroup /job/step, and set a memory limit on one cgroup of that path."""

    def set_limit(size, version=2, limited_cgroup="job/step", mount_root="/", used_bytes=0):
        mount = tmp_path / "c group"
        name = "memory.max" if version == 2 else "memory.limit_in_bytes"
        for cgroup in ("", "job", "job/step") if mount_root == "/" else ("",):
            (mount / cgroup).mkdir(exist_ok=True)
            (mount / cgroup / name).write_text(
                f"{size if cgroup == limited_cgroup else 'max' if version == 2 else 2**63 - 4096}\n"
            )
            (mount / cgroup / "memory.stat").write_text(
                f"file {size}\n{'anon' if version == 2 else 'total_rss'} {used_bytes}\n"
            )
        filesystem = "cgroup2 cgroup2 rw" if version == 2 else "cgroup cgroup rw,memory"
        escaped = str(mount).replace(" ", r"\040")
        (tmp_path / "mountinfo").write_text(
            f"1 0 0:1 / / rw - ext4 /dev/a rw\n2 1 0:2 {mount_root} {escaped} rw shared:1 - {filesystem}\n"
        )
        (tmp_path / "cgroup").write_text("0::/job/step\n" if version == 2 else "5:cpu:/other\n4:memory:/job/step\n0::/\n")
        monkeypatch.setattr(memory, "PROC", tmp_path)

    return set_limit


def make_collect_only_model(env, **settings):
    return make_small_model(env, learning_starts=10**9, **settings)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    "limited_cgroup, mount_root", [("job/step", "/"), ("job", "/"), ("", "/job/step")], ids=["own", "parent", "container"]
)
def test_cgroup_limit_raises_before_first_step(set_cgroup_limit, version, limited_cgroup, mount_root):
    set_cgroup_limit(100 * MB, version, limited_cgroup, mount_root, used_bytes=50 * MB)
    model = make_collect_only_model(RandomEnv(LARGE), buffer_size=10**5)
    with pytest.raises(MemoryError, match=r"needs 0\.08 GB.*container or job.* is 0\.10 GB, with 0\.05 GB in use"):
        model.learn(10_000)
    assert model.num_timesteps == 0 and model.learn(8).num_timesteps == 8  # a short run fills little of it


def test_cgroup_limit_applies_to_sb3_buffer(set_cgroup_limit):
    set_cgroup_limit(50 * MB)
    with pytest.raises(MemoryError):
        make_collect_only_model(RandomEnv(LARGE), buffer_size=10_000, replay_buffer_class=ReplayBuffer).learn(10_000)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces it")
def test_address_space_limit_counts_allocated_memory(monkeypatch):
    monkeypatch.setattr("resource.getrlimit", lambda _: (psutil.Process().memory_info().vms + 100 * MB, -1))
    with pytest.raises(MemoryError, match="ulimit -v"):
        make_collect_only_model(RandomEnv(LARGE), buffer_size=10**5).learn(8)
    make_collect_only_model(RandomEnv(LARGE), buffer_size=1000).learn(8)


def test_mask_memory_is_counted_in_short_run(set_cgroup_limit):
    set_cgroup_limit(50 * MB)
    env = RandomEnv(action_space=spaces.Discrete(1000))
    env.action_masks = lambda: np.ones(1000, bool)
    make_collect_only_model(env, buffer_size=10**5, use_masking=False).learn(8)
    with pytest.raises(MemoryError, match=r"needs 0\.20 GB"):
        make_collect_only_model(env, buffer_size=10**5).learn(8)


@pytest.mark.parametrize("n_envs", [1, 64])
def test_frames_are_measured_early_with_any_number_of_envs(set_cgroup_limit, n_envs):
    set_cgroup_limit(100 * MB)  # one plane a step would fit, and three do not
    model = make_collect_only_model(make_vec_env(lambda: RandomEnv(COLOR_IMAGE, limit=100), n_envs), buffer_size=50_000)
    with pytest.raises(MemoryError):
        model.learn(50_000, lambda *_: model.num_timesteps <= 256)


def test_initial_frame_stacks_do_not_inflate_estimate():
    model = make_collect_only_model(make_vec_env(lambda: RandomEnv(COLOR_IMAGE), 32))
    buffer = model.replay_buffer
    stack = np.random.default_rng(0).integers(0, 255, (32, 7, 36, 36), np.uint8)
    for step in range(4):
        buffer.add(stack[:, step : step + 3], stack[:, step + 1 : step + 4], *np.zeros((3, 32)), [{}] * 32)
    assert buffer.storages[None].estimate_host_bytes_per_step(128) == pytest.approx(36 * 36, rel=0.05)


@requires_lz4
def test_the_size_of_compressed_frames_is_tracked_without_iterating_over_them():
    class NotIterable(list):
        __iter__ = None

    model = make_collect_only_model(RandomEnv(IMAGE), buffer_size=200, compress_frames=True).learn(240)
    pool = model.replay_buffer.storages[None].pool
    pool._blocks = NotIterable(pool._blocks)
    model.learn(8)
    assert pool._n_bytes == sum(map(len, pool._blocks[:]))


@pytest.mark.parametrize("space", [IMAGE, VECTOR])
@pytest.mark.parametrize("train_freq", [4, (3, "episode")])
def test_default_buffer_grows_with_run_and_keeps_all_transitions(space, train_freq):
    env = RandomEnv(space)
    model = make_collect_only_model(env, buffer_size=30_000, max_buffer_size=10**6, train_freq=train_freq)
    sizes = set()
    for _ in range(20):
        buffer = model.learn(10).replay_buffer
        sizes.add(buffer.buffer_size)
        assert not buffer.full and buffer.buffer_size <= 2 * len(env.actions) + 10
    assert len(sizes) <= 6
    for _ in range(buffer.buffer_size):
        buffer.add(buffer.observations[0], buffer.observations[1], *np.zeros((3, 1)), [{}])
    assert buffer.actions[: len(env.actions)].ravel().tolist() == env.actions and not buffer.full
    model.buffer_size = model.max_buffer_size = 8
    assert model.learn(20).replay_buffer.buffer_size == 8


def test_training_continues_when_default_buffer_cannot_grow(set_cgroup_limit, monkeypatch):
    monkeypatch.setattr(buffers, "compute_capacity", lambda _, lifetime_timesteps: 10**5 if lifetime_timesteps else 20)
    set_cgroup_limit(50 * MB)
    with pytest.warns(UserWarning, match="stops growing"):
        model = make_small_model(RandomEnv(LARGE), buffer_size=None).learn(40)
    assert model.replay_buffer.buffer_size == 20 and model._n_updates


@pytest.mark.parametrize("size", [100, 200_000])
def test_loaded_default_buffer_grows_to_passed_buffer_size(size, tmp_path):
    make_small_model(buffer_size=None).learn(40).save_replay_buffer(tmp_path / "buffer")
    model = make_small_model(buffer_size=size)
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.learn(200).replay_buffer.n_stored == min(size, 240) and model.replay_buffer.max_capacity == size


def test_assigning_none_restores_default_buffer_size():
    model = make_small_model(buffer_size=50).learn(40)
    model.buffer_size = None
    buffer = model.learn(40).replay_buffer
    assert (model.buffer_size, buffer.n_stored) == (config.INITIAL_BUFFER_SIZE, 80) and buffer.buffer_size < 200
