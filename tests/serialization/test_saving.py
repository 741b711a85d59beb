import io
import os
import pickle
import shutil

import numpy as np
import pytest
from helpers import SPACES, Counter, RandomEnv, add_step, assert_same_weights, flatten_state, make_small_model
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env

from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.serialization import files


@pytest.mark.parametrize("method", ["save", "save_replay_buffer"])
def test_failed_save_keeps_previous_file(method, tmp_path, monkeypatch):
    model = make_small_model().learn(20)
    path = tmp_path / "run.v2"
    getattr(model, method)(path)
    before = path.read_bytes()

    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        getattr(model.learn(20), method)(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_paths_and_open_files_work_as_in_sb3(tmp_path):
    model = make_small_model()
    stream = io.BytesIO()
    model.save(str(tmp_path / "new" / "model"))
    model.save(stream)
    (tmp_path / "link.zip").symlink_to(tmp_path / "new" / "model.zip")
    model.save(tmp_path / "link")
    assert (tmp_path / "link.zip").is_symlink()
    for source in (tmp_path / "new" / "model", tmp_path / "link.zip", stream):
        assert_same_weights(DuelingDoubleDQN.load(source), model)


def test_loaded_model_allocates_no_buffer(tmp_path):
    make_small_model(buffer_size=10**12).save(tmp_path / "model")
    model = DuelingDoubleDQN.load(tmp_path / "model")
    assert model.predict(np.zeros(3))[0] in range(3)
    assert not {"storages", "sampler", "columns"} & vars(model.replay_buffer).keys()


@pytest.fixture
def invalid_files(tmp_path, monkeypatch):
    model = make_small_model(Counter(), seed=1).learn(20)
    model.save(tmp_path / "valid")
    model.save_replay_buffer(tmp_path / "valid")
    for suffix in ("zip", "pkl"):
        (tmp_path / f"truncated.{suffix}").write_bytes((tmp_path / f"valid.{suffix}").read_bytes()[:-300])
    make_small_model(Counter(), DQN).save(tmp_path / "sb3_dqn")
    make_small_model().learn(8).save_replay_buffer(tmp_path / "other_space")
    make_small_model(make_vec_env(Counter, 2)).learn(8).save_replay_buffer(tmp_path / "two_envs")
    (tmp_path / "list.pkl").write_bytes(pickle.dumps([]))
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT_VERSION", files.FORMAT_VERSION + 1)
        model.save(tmp_path / "newer")
        model.save_replay_buffer(tmp_path / "newer")
    return tmp_path


def test_invalid_model_error_names_cause(invalid_files):
    model = make_small_model(Counter(), policy_kwargs=dict(layer_norm=False))
    before = flatten_state(model.policy)
    for name, cause in (("truncated", "is truncated"), ("newer", "upgrade"), ("sb3_dqn", "plain DQN")):
        with pytest.raises(ValueError, match=cause):
            DuelingDoubleDQN.load(invalid_files / name)
        with pytest.raises((ValueError, RuntimeError)):
            model.set_parameters(str(invalid_files / name))
    assert flatten_state(model.policy).equal(before)


def test_invalid_buffer_error_names_cause(invalid_files):
    model = make_small_model(Counter())
    before = model.replay_buffer
    causes = dict(
        truncated="is truncated", newer="upgrade", other_space="observation_space", two_envs="n_envs=2", list="not a replay"
    )
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=cause):
            model.load_replay_buffer(invalid_files / name)
        assert model.replay_buffer is before


def test_wrapped_around_buffer_round_trips(tmp_path):
    model = make_small_model(Counter(), buffer_size=16).learn(40)
    loaded_model = make_small_model(Counter(), buffer_size=16)
    model.replay_buffer.device = "cuda"
    model.save_replay_buffer(tmp_path / "buffer")
    model.replay_buffer.device = model.device
    loaded_model.load_replay_buffer(tmp_path / "buffer")
    samples = []
    for buffer in (model.replay_buffer, loaded_model.replay_buffer):
        add_step(buffer, 0)
        buffer.set_beta(0.5)
        np.random.seed(0)
        samples.append(buffer.sample(16))
    assert len(samples[0].weights.unique()) > 3
    np.testing.assert_equal(*([np.asarray(field) for field in sample] for sample in samples))


@pytest.mark.parametrize(
    ("space", "options"),
    [
        ("box", {}),
        ("dict", {}),
        ("box", dict(optimize_memory_usage=True, replay_buffer_kwargs=dict(handle_timeout_termination=False))),
    ],
)
def test_dqn_buffer_is_converted(space, options, tmp_path):
    dqn = make_small_model(RandomEnv(SPACES[space]), DQN, buffer_size=30, learning_starts=100, **options).learn(40)
    dqn.save_replay_buffer(tmp_path / "buffer")
    model = make_small_model(RandomEnv(SPACES[space]), buffer_size=10)
    model.load_replay_buffer(tmp_path / "buffer")
    oldest_first = np.roll(dqn.replay_buffer.rewards, -10, axis=0)[bool(options) :]
    np.testing.assert_array_equal(model.replay_buffer.rewards[: model.replay_buffer.size()], oldest_first)
    model.train(2, 8)
    assert len(set(model.replay_buffer.sampler.tree.leaves)) > 3


def raise_permission_error(*_, **__):
    raise PermissionError(13, "Permission denied")


def test_save_replaces_file_when_chmod_fails(tmp_path, monkeypatch):
    path = tmp_path / "model.zip"
    path.write_bytes(b"previous")
    model = make_small_model()
    monkeypatch.setattr(os, "chmod", raise_permission_error)
    with pytest.warns(UserWarning, match="default permissions"):
        model.save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert_same_weights(DuelingDoubleDQN.load(path), model)


def test_save_keeps_both_files_when_rename_fails(tmp_path, monkeypatch):
    path = tmp_path / "model.zip"
    monkeypatch.setattr(os, "replace", raise_permission_error)
    first = make_small_model(seed=1)
    first.save(path)
    assert list(tmp_path.iterdir()) == [path]
    second = make_small_model(seed=2)
    with pytest.warns(UserWarning, match="is unchanged") as records:
        second.save(path)
    (fallback_path,) = set(tmp_path.iterdir()) - {path}
    assert f"saved as {fallback_path}" in str(records[0].message)
    assert_same_weights(DuelingDoubleDQN.load(path), first)
    assert_same_weights(DuelingDoubleDQN.load(fallback_path), second)


def test_save_keeps_temporary_file_when_rename_and_copy_fail(tmp_path, monkeypatch):
    model = make_small_model()
    monkeypatch.setattr(os, "replace", raise_permission_error)
    monkeypatch.setattr(shutil, "copyfileobj", raise_permission_error)
    with pytest.raises(PermissionError, match=r"The complete file is .*\.partial"):
        model.save(tmp_path / "model.zip")
    (partial_path,) = tmp_path.iterdir()
    assert_same_weights(DuelingDoubleDQN.load(partial_path), model)


@pytest.mark.parametrize("methods", [("save", "save_replay_buffer"), ("save_replay_buffer", "save")])
def test_model_and_buffer_do_not_overwrite_each_other(methods, tmp_path):
    path = tmp_path / "lr_0.001"
    model = make_small_model().learn(20)
    save_first, save_second = (getattr(model, method) for method in methods)
    save_first(path)
    expected = path.read_bytes()
    with pytest.raises(ValueError, match="another kind of file"):
        save_second(path)
    assert path.read_bytes() == expected
    save_first(path)


@pytest.mark.filterwarnings("error:The learning rate")
def test_load_overrides_a_constant_learning_rate_with_the_default(tmp_path):
    make_small_model(learning_rate=1e-3).learn(20).save(tmp_path / "model")
    model = DuelingDoubleDQN.load(tmp_path / "model", learning_rate=2e-3)
    assert (model.learning_rate, model.learning_rate_decay) == (2e-3, True)
