import json
import os
import shutil
import signal
import traceback
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium.spaces import MultiDiscrete
from gymnasium.wrappers import TransformAction, TransformObservation
from helpers import FIXTURES, IMAGE, Counter, RandomEnv, StochasticExtractor, assert_same_weights, make_small_model
from stable_baselines3.common.callbacks import ConvertCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from benchmarks.reliability.kill_and_resume import kill_and_resume
from sb3_dueling import DuelingDoubleDQN, ResumableCheckpointCallback, config, resume
from sb3_dueling.serialization import files, snapshots

TOTAL_TIMESTEPS = 400
EPISODE_LENGTH = 10
IGNORE_FORK_WARNING = "ignore:This process .* is multi-threaded, use of fork:DeprecationWarning"


class SimulatedCrashError(Exception):
    pass


def make_step_callback(step, action):
    def callback(variables, _):
        return variables["self"].num_timesteps != step or action()

    return ConvertCallback(callback)


def raise_crash():
    raise SimulatedCrashError


def wrap_repeating_observations(env):
    return TransformObservation(env, lambda observation: observation % 100, None)


def wrap_multi_discrete_actions(env):
    return TransformAction(env, lambda action: action.sum() % 2, MultiDiscrete([5, 7], start=[1, -3]))


def list_checkpoint_names(directory):
    return [path.name for path in snapshots.list_checkpoints(directory)]


@pytest.mark.parametrize(
    "options",
    [
        dict(learning_rate=None, learning_starts=None),
        dict(train_freq=4, gradient_steps=-1, target_update_interval=7),  # the checkpoint falls inside a rollout
        dict(train_freq=(4, "episode"), gradient_steps=5),
        dict(n_envs=3, normalize=True),
        dict(exploration_round_robin=True, wrapper_class=wrap_repeating_observations),
        dict(wrapper_class=wrap_multi_discrete_actions),
        dict(accelerate=False, policy_kwargs=dict(features_extractor_class=StochasticExtractor), train_freq=10),
    ],
    ids=lambda options: ",".join(options),
)
def test_resumed_run_equals_uninterrupted_run(options, tmp_path):
    options = dict(learning_rate=LinearSchedule(1e-2, 0, 1), buffer_size=120, exploration_fraction=0.8, train_freq=5) | options
    n_envs = options.pop("n_envs", 1)
    normalize = options.pop("normalize", False)
    wrapper_class = options.pop("wrapper_class", None)
    stop_step = 150

    def make_env(first_episode=1):
        envs = make_vec_env(
            Counter, n_envs, env_kwargs=dict(length=EPISODE_LENGTH, first_episode=first_episode), wrapper_class=wrapper_class
        )
        return VecNormalize(envs) if normalize else envs

    uninterrupted = make_small_model(make_env(), **options).learn(TOTAL_TIMESTEPS)
    make_small_model(make_env(), **options).learn(
        TOTAL_TIMESTEPS,
        [ResumableCheckpointCallback(TOTAL_TIMESTEPS, tmp_path / "stopped"), make_step_callback(stop_step, lambda: False)],
    )
    with pytest.raises(SimulatedCrashError):
        make_small_model(make_env(), **options).learn(
            TOTAL_TIMESTEPS,
            [ResumableCheckpointCallback(stop_step, tmp_path / "crashed"), make_step_callback(stop_step + 33, raise_crash)],
        )
    rerun_directory = shutil.copytree(tmp_path / "crashed", tmp_path / "rerun")
    next_episode = stop_step // n_envs // EPISODE_LENGTH + 1
    rerun_model = make_small_model(make_env(next_episode), **options, seed=None)
    rerun_model.learn(TOTAL_TIMESTEPS, ResumableCheckpointCallback(stop_step, rerun_directory, resume=True))
    resumed_models = [resume(tmp_path / name, make_env(next_episode)) for name in ("stopped", "crashed")]

    for model in (rerun_model, *resumed_models):
        assert model._num_timesteps_at_start == stop_step
        assert_same_weights(model, uninterrupted)
        np.testing.assert_array_equal(model.replay_buffer.sampler.tree.nodes, uninterrupted.replay_buffer.sampler.tree.nodes)
        for name in ("num_timesteps", "_n_updates", "_episode_num", "exploration_rate"):
            assert getattr(model, name) == getattr(uninterrupted, name)


def test_resume_keeps_saved_values_when_defaults_change(tmp_path, monkeypatch):
    with pytest.raises(SimulatedCrashError):
        make_small_model().learn(100, [ResumableCheckpointCallback(40, tmp_path), make_step_callback(50, raise_crash)])
    before = make_small_model().prioritized_replay_alpha
    metadata = config._FIELDS["prioritized_replay_alpha"] | dict(get_default=lambda *_: 0.123)
    monkeypatch.setitem(config._FIELDS, "prioritized_replay_alpha", metadata)
    model = make_small_model().learn(100, ResumableCheckpointCallback(40, tmp_path, resume=True))
    assert (model._num_timesteps_at_start, model.prioritized_replay_alpha, model.replay_buffer.alpha) == (40, before, before)


def test_keep_limits_checkpoints_and_finished_run_does_not_train(tmp_path):
    model = make_small_model().learn(100, ResumableCheckpointCallback("3e1", tmp_path, keep=2))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint_3_90_steps", "checkpoint_4_100_steps"]
    assert_same_weights(resume(tmp_path, RandomEnv()), model)
    assert len(list_checkpoint_names(tmp_path)) == 2


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_writes_checkpoint_and_is_reraised(signal_number, tmp_path):
    def raise_on_signal(*_):
        raise SimulatedCrashError

    original = signal.signal(signal_number, raise_on_signal)
    try:
        with pytest.raises(SimulatedCrashError):
            make_small_model().learn(
                100,
                [
                    ResumableCheckpointCallback(1000, tmp_path),
                    make_step_callback(41, lambda: not os.kill(os.getpid(), signal_number)),
                ],
            )
        assert signal.getsignal(signal_number) is raise_on_signal
    finally:
        signal.signal(signal_number, original)
    assert list_checkpoint_names(tmp_path) == ["checkpoint_1_42_steps"]
    model = resume(tmp_path, RandomEnv())
    assert model.num_timesteps == model.replay_buffer.pos == 100


def test_crash_writes_no_checkpoint_and_restores_signal_handlers(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    callback = ResumableCheckpointCallback(1000, tmp_path)
    with pytest.raises(SimulatedCrashError):
        make_small_model().learn(100, [callback, make_step_callback(30, raise_crash)])
    callback.on_training_end()  # as the zoo does
    assert not list_checkpoint_names(tmp_path) and signal.getsignal(signal.SIGTERM) is before


def test_resume_skips_corrupt_checkpoint_and_rejects_newer_format(tmp_path, monkeypatch):
    make_small_model().learn(100, ResumableCheckpointCallback(60, tmp_path))
    os.truncate(tmp_path / "checkpoint_2_100_steps" / snapshots.BUFFER_FILENAME, 10)
    with pytest.warns(UserWarning, match="corrupt, so it is skipped"):
        assert resume(tmp_path, RandomEnv())._num_timesteps_at_start == 60
    assert list_checkpoint_names(tmp_path) == ["checkpoint_1_60_steps", "checkpoint_3_100_steps"]
    monkeypatch.setattr(files, "FORMAT_VERSION", 0)
    with pytest.raises(ValueError, match="upgrade"):
        resume(tmp_path, RandomEnv())


def test_save_path_of_another_run_is_rejected(tmp_path):
    make_small_model().learn(40, ResumableCheckpointCallback(20, tmp_path))
    with pytest.raises(ValueError, match="another run's checkpoints"):
        make_small_model().learn(40, ResumableCheckpointCallback(20, tmp_path))
    with pytest.raises(ValueError, match=r"gamma=0\.5"):
        make_small_model(gamma=0.9).learn(40, ResumableCheckpointCallback(20, tmp_path, resume=True))
    with pytest.raises(ValueError, match="VecNormalize"):
        resume(tmp_path, VecNormalize(make_vec_env(RandomEnv)))
    with pytest.raises(ValueError, match="no valid checkpoint"):
        resume(tmp_path / "missing", RandomEnv())
    assert list_checkpoint_names(tmp_path) == ["checkpoint_1_20_steps", "checkpoint_2_40_steps"]


def test_resume_preserves_subclass(tmp_path):
    class CustomDQN(DuelingDoubleDQN):
        pass

    make_small_model(algorithm=CustomDQN).learn(20, ResumableCheckpointCallback(20, tmp_path))
    assert type(resume(tmp_path, RandomEnv())).__name__ == "CustomDQN"


def test_eval_callback_keeps_best_model_and_history(tmp_path):
    def make_eval_callback(reward):
        env = make_vec_env(Counter, env_kwargs=dict(rewards=lambda *_: reward))
        return EvalCallback(env, eval_freq=20, n_eval_episodes=1, log_path=tmp_path, best_model_save_path=tmp_path, verbose=0)

    with pytest.raises(SimulatedCrashError):
        make_small_model(Counter()).learn(
            80, [ResumableCheckpointCallback(40, tmp_path), make_eval_callback(5), make_step_callback(50, raise_crash)]
        )
    resume(tmp_path, Counter(), make_eval_callback(1))
    assert DuelingDoubleDQN.load(tmp_path / "best_model").num_timesteps == 20
    assert np.load(tmp_path / "evaluations.npz")["results"].ravel().tolist() == [50, 50, 10, 10]


@pytest.mark.filterwarnings(IGNORE_FORK_WARNING)
def test_sigint_writes_checkpoint_after_env_workers_exit(tmp_path):
    env = SubprocVecEnv([RandomEnv], start_method="fork")

    def kill_worker_and_interrupt():
        env.processes[0].kill()
        env.processes[0].join()
        signal.raise_signal(signal.SIGINT)
        return True

    original = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as exception_info:
            make_small_model(env).learn(
                100, [ResumableCheckpointCallback(1000, tmp_path), make_step_callback(41, kill_worker_and_interrupt)]
            )
    finally:
        signal.signal(signal.SIGINT, original)
    # The failed send's frames hold a view of a BytesIO, which raises BufferError if the cycle collector frees it first.
    error = exception_info.value
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
    assert resume(tmp_path, RandomEnv())._num_timesteps_at_start == 41


def test_run_resumes_after_sigkill(tmp_path):
    model, _ = kill_and_resume(tmp_path, n_kills=3)
    assert model.replay_buffer.n_stored == model.num_timesteps == 1200


def test_run_resumes_after_callback_assigns_setting(tmp_path):
    def run_until(stop_step):
        def assign_learning_rate(variables, _):
            if variables["self"].num_timesteps == 20:
                variables["self"].learning_rate = 1e-4
            return variables["self"].num_timesteps < stop_step

        return make_small_model().learn(
            80, [ResumableCheckpointCallback(1000, tmp_path, resume=True), ConvertCallback(assign_learning_rate)]
        )

    starts = [run_until(stop_step)._num_timesteps_at_start for stop_step in (40, 60)]
    assert starts == [0, 40] and run_until(100).learning_rate == 1e-4


def run_stages(directory, crash_step=None, reloads=False):
    """Between its calls, this script saves the model and halves its learning rate."""
    env = VecNormalize(make_vec_env(Counter))
    model = make_small_model(env)
    for stage in range(4):
        callbacks = [ResumableCheckpointCallback(20, directory, resume=True), make_step_callback(crash_step, raise_crash)]
        model.learn(40, callbacks, reset_num_timesteps=False).save(directory / f"stage_{stage}")
        env.save(directory / f"stage_{stage}.pkl")
        if reloads:
            model = DuelingDoubleDQN.load(directory / f"stage_{stage}", env, "cpu")
        model.learning_rate /= 2
    return model


@pytest.mark.parametrize("reloads", [False, True])
def test_code_between_calls_gets_each_calls_model_in_a_rerun(reloads, tmp_path):
    with pytest.raises(SimulatedCrashError):
        run_stages(tmp_path, crash_step=105, reloads=reloads)
    expected_models = [DuelingDoubleDQN.load(tmp_path / f"stage_{stage}", device="cpu") for stage in range(2)]
    expected_count = VecNormalize.load(tmp_path / "stage_0.pkl", make_vec_env(Counter)).obs_rms.count
    for _ in range(2):  # the second time, every call has finished
        assert run_stages(tmp_path, reloads=reloads).learning_rate == 1e-3 / 16
        models = [DuelingDoubleDQN.load(tmp_path / f"stage_{stage}", device="cpu") for stage in range(4)]
        assert [model.num_timesteps for model in models] == [40, 80, 120, 160]
        for model, expected_model in zip(models, expected_models, strict=False):
            assert_same_weights(model, expected_model)
        assert VecNormalize.load(tmp_path / "stage_0.pkl", make_vec_env(Counter)).obs_rms.count == expected_count


def test_finished_call_restores_its_eval_callback(tmp_path):
    def run_calls():
        model = make_small_model(Counter())
        eval_callback = EvalCallback(make_vec_env(Counter), eval_freq=20, n_eval_episodes=1, verbose=0)
        call_counts = []
        for _ in range(3):
            model.learn(40, [ResumableCheckpointCallback(20, tmp_path, resume=True), eval_callback])
            call_counts.append(eval_callback.n_calls)
        return call_counts

    assert run_calls() == run_calls() == [40, 80, 120]


@pytest.mark.parametrize("is_missing", [True, False])
def test_run_resumes_without_valid_finished_calls(is_missing, tmp_path):
    def run_calls(crash_step):
        model = make_small_model()
        for _ in range(3):
            callbacks = [ResumableCheckpointCallback(20, tmp_path, resume=True), make_step_callback(crash_step, raise_crash)]
            model.learn(40, callbacks, reset_num_timesteps=False)
        return model

    with pytest.raises(SimulatedCrashError):
        run_calls(105)
    if is_missing:
        shutil.rmtree(tmp_path / "finished_calls")  # as in a run of release 0.9
    else:
        os.truncate(tmp_path / "finished_calls/0/model.zip", 100)
    with pytest.warns(UserWarning, match="returns another call's model"):
        model = run_calls(None)
    assert (model._num_timesteps_at_start, model.num_timesteps) == (100, 120)


@pytest.mark.parametrize(("step", "interrupt"), [(50, raise_crash), (40, lambda: False)])
def test_model_loaded_from_an_unfinished_call_resumes_that_call(step, interrupt, tmp_path):
    with suppress(SimulatedCrashError):
        make_small_model().learn(100, [ResumableCheckpointCallback(40, tmp_path), make_step_callback(step, interrupt)])
    model = DuelingDoubleDQN.load(tmp_path / "checkpoint_1_40_steps/model.zip", RandomEnv(), "cpu")
    assert model.learn(100, ResumableCheckpointCallback(40, tmp_path, resume=True))._num_timesteps_at_start == 40


def run_script(directory, prepare=None, env=None, stop_step=None, **options):
    model = make_small_model(env, **options)
    if prepare:
        prepare(model)
    return model.learn(
        24, [ResumableCheckpointCallback(12, directory, resume=True), make_step_callback(stop_step, lambda: False)]
    )


def make_optimizer_options(optimizer_class=th.optim.Adam, **options):
    return dict(prepare=lambda model: setattr(model.policy, "optimizer", optimizer_class(model.q_net.parameters(), **options)))


CHANGES = dict(
    seed=lambda variant: dict(seed=1 + variant),
    weight_decay=lambda variant: dict(policy_kwargs=dict(optimizer_kwargs=dict(weight_decay=0.1 + variant))),
    assigned_weight_decay=lambda variant: dict(
        prepare=lambda model: model.policy.optimizer.param_groups[0].update(weight_decay=1 + variant)
    ),
    factory_weight_decay=lambda variant: dict(
        policy_kwargs=dict(optimizer_class=lambda weights, lr: th.optim.Adam(weights, lr, weight_decay=1 - variant))
    ),
    custom_optimizer=lambda variant: make_optimizer_options([th.optim.Adam, th.optim.RMSprop][variant]),
    custom_learning_rate=lambda variant: make_optimizer_options(lr=0.01 + variant) | dict(learning_rate=None),
    back_to_default=lambda variant: dict(td_target=["target", "double"][variant]),
    late_learning_rate=lambda variant: dict(
        learning_rate=lambda progress_remaining: 1e-3 if progress_remaining > 0.2 else 1e-4 * variant
    ),
    exploration=lambda variant: dict(prepare=lambda model: setattr(model, "exploration_schedule", lambda _: variant / 2)),
    normalizer=lambda variant: dict(env=VecNormalize(make_vec_env(RandomEnv), norm_reward=bool(variant))),
)


@pytest.mark.parametrize("change_name", CHANGES)
def test_resume_rejects_changed_script_and_accepts_same_script(change_name, tmp_path):
    run_script(tmp_path, stop_step=12, **CHANGES[change_name](0))
    with pytest.raises(ValueError, match="Resume with the same settings"):
        run_script(tmp_path, **CHANGES[change_name](1))
    assert run_script(tmp_path, **CHANGES[change_name](0))._num_timesteps_at_start == 12


def test_resume_prints_start_step_kept_settings_and_completion(tmp_path, capsys):
    run_script(tmp_path, stop_step=12, seed=5)
    assert not capsys.readouterr().out
    assert run_script(tmp_path, seed=None).seed == 5
    assert "at step 12 of 24.\nIt keeps its own seed=5." in capsys.readouterr().out
    resume(tmp_path, RandomEnv())
    assert "already finished at step 24" in capsys.readouterr().out


def test_omitted_policy_kwargs_come_from_checkpoint(tmp_path):
    run_script(tmp_path, stop_step=12, policy_kwargs=dict(dueling="max"))
    model = DuelingDoubleDQN("MlpPolicy", RandomEnv(), device="cpu").learn(
        24, ResumableCheckpointCallback(12, tmp_path, resume=True)
    )
    assert (model.policy.architecture["dueling"], model.policy.net_arch) == ("max", [16])


@pytest.mark.parametrize("has_checksums", [True, False])
@pytest.mark.parametrize(
    "name", [snapshots.MODEL_FILENAME, snapshots.BUFFER_FILENAME, snapshots.STATE_FILENAME, snapshots.MANIFEST_FILENAME]
)
def test_same_size_corruption_falls_back_to_older_checkpoint(name, has_checksums, tmp_path):
    run_script(tmp_path)
    for path in tmp_path.glob(f"*/{snapshots.MANIFEST_FILENAME}"):
        path.write_text(
            json.dumps(
                {key: value for key, value in json.loads(path.read_text()).items() if has_checksums or key != "checksums"}
            )
        )
    path = snapshots.list_checkpoints(tmp_path)[-1] / name
    content = bytearray(path.read_bytes())
    middle = len(content) // 2
    if has_checksums:
        content[middle] ^= 0x80
    else:
        content[middle:] = bytes(len(content) - middle)  # as after a power failure
    path.write_bytes(content)
    with pytest.warns(UserWarning, match="corrupt, so it is skipped"):
        assert resume(tmp_path, RandomEnv())._num_timesteps_at_start == 12
    assert list_checkpoint_names(tmp_path) == ["checkpoint_1_12_steps", "checkpoint_3_24_steps"]


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs /proc")
def test_directory_is_synced_before_older_checkpoint_is_deleted(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(
        os,
        "fsync",
        lambda descriptor: synced.append((Path(f"/proc/self/fd/{descriptor}").resolve(), list_checkpoint_names(tmp_path))),
    )
    make_small_model().learn(24, ResumableCheckpointCallback(12, tmp_path, keep=1))
    assert synced[-2:] == [
        (tmp_path / ".checkpoint.partial", ["checkpoint_1_12_steps"]),
        (tmp_path, ["checkpoint_1_12_steps", "checkpoint_2_24_steps"]),
    ]


@pytest.mark.filterwarnings(IGNORE_FORK_WARNING)
@pytest.mark.parametrize("mode", ["sync", "async", "vector_entry_point"])
def test_gymnasium_vector_env_keeps_random_state(mode, tmp_path):
    first = gym.make_vec("CartPole-v1", 2, mode)
    second = gym.make_vec("CartPole-v1", 2, mode)
    make_small_model(first).learn(80, ResumableCheckpointCallback(80, tmp_path))
    resume(tmp_path, second)
    np.testing.assert_array_equal(first.reset()[0], second.reset()[0])
    first.close()
    second.close()


def test_old_run_of_renamed_policy_matches_script_after_resume(tmp_path):
    """Format 1's CnnPolicy is the current NatureCnnPolicy."""
    format_1_model = DuelingDoubleDQN.load(FIXTURES / "v1/default_networks/image", RandomEnv(IMAGE), "cpu", buffer_size=50)
    format_1_model.learn(8, [ResumableCheckpointCallback(100, tmp_path), make_step_callback(4, lambda: False)])
    resume(tmp_path, RandomEnv(IMAGE), device="cpu")
    script = DuelingDoubleDQN(
        "NatureCnnPolicy",
        RandomEnv(IMAGE),
        buffer_size=50,
        policy_kwargs=format_1_model.policy_kwargs,
        scale_rewards=False,
        use_masking=False,
        device="cpu",
    )
    assert script.learn(8, ResumableCheckpointCallback(100, tmp_path, resume=True))._num_timesteps_at_start == 8
    with pytest.raises(ValueError, match="policy_class"):
        DuelingDoubleDQN("MlpPolicy", RandomEnv(IMAGE), buffer_size=50).learn(
            8, ResumableCheckpointCallback(100, tmp_path, resume=True)
        )


def test_checkpoints_are_valid_when_every_rename_fails(tmp_path, monkeypatch):
    def reject_rename(*_):
        raise PermissionError(13, "The file is in use")

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", reject_rename)
        patch.setattr(os, "replace", reject_rename)
        with pytest.warns(UserWarning, match="Deleting the old checkpoint .*checkpoint_1_12_steps"):
            model = make_small_model().learn(24, ResumableCheckpointCallback(12, tmp_path, keep=1))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint_1_12_steps", "checkpoint_2_24_steps"]
    resumed = resume(tmp_path, RandomEnv())
    assert resumed._num_timesteps_at_start == 24
    assert_same_weights(resumed, model)
