"""The zoo's commands, run in this process where possible: a new process takes seconds to start."""

import importlib
import os
import re
import runpy
import shutil
import subprocess
import sys
import time
import uuid
from argparse import Namespace
from pathlib import Path
from unittest.mock import MagicMock

import gymnasium as gym
import numpy as np
import optuna
import pytest
import torch as th
import yaml
from helpers import SPACES, RandomEnv, assert_same_weights
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_dueling import DuelingDoubleDQN

SMALL_CONFIG = "{policy: MlpPolicy, n_timesteps: 60, learning_starts: 20, train_freq: 2, policy_kwargs: 'dict(net_arch=[8])'}"
SEARCH_ARGUMENTS = ["-optimize", "--no-optim-plots", "--eval-episodes", 1, "--pruner", "none"]


class MarkedExtractor(FlattenExtractor):
    pass


class OneLegalActionEnv(gym.Env):
    """Only the mask identifies the legal action: the observation is constant."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(5)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, render_mode=None, reward=1.0):
        self.render_mode = render_mode
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._sample_next_state(), {}

    def _sample_next_state(self):
        self.legal_action = self.np_random.integers(5)
        return np.zeros(1, np.float32)

    def action_masks(self):
        return np.arange(5) == self.legal_action

    def step(self, action):
        if action != self.legal_action:
            raise RuntimeError("illegal action")
        return self._sample_next_state(), self.reward, False, False, {}

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


class RunRecorder(BaseCallback):
    """Records each model that the zoo trains, and its state at the start."""

    runs = []  # noqa: RUF012

    def _on_training_start(self):
        self.first_step = self.model.num_timesteps
        self.first_epsilon = None
        RunRecorder.runs.append(self)

    def _on_step(self):
        if self.n_calls == 2:
            self.first_epsilon = self.model.exploration_rate
        return True


class BlockSecondTrialCallback(BaseCallback):
    trial_count = 0

    def _on_training_start(self):
        BlockSecondTrialCallback.trial_count += 1
        if BlockSecondTrialCallback.trial_count == 2:
            Path("blocked").touch()
            time.sleep(600)

    def _on_step(self):
        return True


@pytest.fixture(autouse=True)
def set_up_zoo(tmp_path, monkeypatch):
    # Imported late: the zoo replaces Gymnasium's TimeLimit for the whole process.
    from sb3_dueling.zoo import register

    register()
    monkeypatch.chdir(tmp_path)
    for directory in Path(__file__).parents[:2]:  # subprocesses import this module and helpers
        monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)
    monkeypatch.setattr(RunRecorder, "runs", [])
    for env_id in ("OneLegal-v0", "MinAtar/Fake-v1"):
        monkeypatch.setitem(
            gym.registry, env_id, gym.envs.registration.EnvSpec(env_id, OneLegalActionEnv, max_episode_steps=10)
        )
    write_config()


def write_config(**settings):
    block = yaml.safe_load(SMALL_CONFIG) | {"callback": f"{__name__}.RunRecorder"} | settings
    Path("small.yml").write_text(yaml.dump({"default": block}))


def build_arguments(*args, algo="dueling_dqn", env="CartPole-v1"):
    return ["--algo", algo, "--env", env, "-f", "logs", *map(str, args)]


def run_script(script, *args, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [script, *build_arguments(*args, **options)])
        patch.delitem(sys.modules, f"rl_zoo3.{script}", raising=False)
        runpy.run_module(f"rl_zoo3.{script}", run_name="__main__")


def train(*args, config="small.yml", **options):
    """Return the last model that was trained."""
    run_script("train", "--conf", config, "--device", "cpu", "--seed", 0, *args, **options)
    return RunRecorder.runs[-1].model


def test_zoo_commands_train_and_enjoy(capsys):
    arguments = build_arguments("-n", 100, "-params", "learning_starts:50", "tau:0.125")
    subprocess.run([sys.executable, "-m", "rl_zoo3.train", *arguments], check=True)
    model = DuelingDoubleDQN.load("logs/dueling_dqn/CartPole-v1_1/CartPole-v1.zip")
    assert model.num_timesteps >= 100 and model._n_updates > 0 and model.tau == 0.125

    run_script("enjoy", "--no-render", "-n", 600)
    assert "Mean reward" in capsys.readouterr().out


def test_multi_discrete_actions_train_and_enjoy(monkeypatch, capsys):
    space = gym.spaces.MultiDiscrete([5, 7, 3], start=[1, -3, 0])
    monkeypatch.setitem(
        gym.registry,
        "MultiDiscrete-v0",
        gym.envs.registration.EnvSpec("MultiDiscrete-v0", lambda: RandomEnv(action_space=space)),
    )
    model = train("--eval-freq", 30, "--eval-episodes", 1, env="MultiDiscrete-v0")
    assert model.action_space == space and model._n_updates > 0
    run_script("enjoy", "--no-render", "-n", 60, env="MultiDiscrete-v0")
    assert "Mean reward" in capsys.readouterr().out


def test_trained_agent_config_omits_recipe_network():
    train("-n", 4)
    run_script("train", "-n", 4, "-i", "logs/dueling_dqn/CartPole-v1_1/CartPole-v1.zip")
    assert "net_arch" not in Path("logs/dueling_dqn/CartPole-v1_2/CartPole-v1/config.yml").read_text()


def test_launcher_trains_in_subprocess_envs_without_the_hook(monkeypatch):
    monkeypatch.setenv("SB3_DUELING_HOOK", "0")
    Path("small.yml").write_text(f"default: {SMALL_CONFIG}")
    options = ["--conf", "small.yml", "--vec-env", "subproc", "--eval-freq", "-1"]
    subprocess.run([sys.executable, "-m", "sb3_dueling", "train", *options], check=True)
    assert DuelingDoubleDQN.load("logs/dueling_dqn/CartPole-v1_1/CartPole-v1.zip").num_timesteps == 60


def test_register_is_idempotent():
    import rl_zoo3

    from sb3_dueling.zoo import register

    create_test_env = rl_zoo3.create_test_env
    register()
    assert rl_zoo3.create_test_env is create_test_env
    assert rl_zoo3.ALGOS["dqn"] is DQN


def test_only_dueling_dqn_uses_dueling_manager():
    from rl_zoo3.exp_manager import ExperimentManager

    class CustomManager(ExperimentManager):
        pass

    assert type(ExperimentManager(None, "dqn", "CartPole-v1", "logs")) is ExperimentManager
    assert type(CustomManager(None, "dqn", "CartPole-v1", "logs")) is CustomManager
    manager = CustomManager(None, algo="dueling_dqn", env_id="CartPole-v1", log_folder="logs")
    assert isinstance(manager, CustomManager)
    assert Path(manager.config).samefile(Path(__file__).parents[2] / "hyperparams" / "dueling_dqn.yml")


@pytest.mark.parametrize("env", ["CartPole-v1", "MountainCar-v0", "Acrobot-v1", "LunarLander-v3", "FrozenLake-v1"])
def test_shipped_settings_train(env):
    if env.startswith("LunarLander"):
        pytest.importorskip("Box2D")
    run_script("train", "-n", 40, "-params", "learning_starts:8", f"callback:'{__name__}.RunRecorder'", env=env)
    assert RunRecorder.runs[-1].model._n_updates > 0


def test_zoo_dqn_settings_apply_unchanged():
    import rl_zoo3

    config = Path(rl_zoo3.__file__).parent / "hyperparams" / "dqn.yml"
    model = train("-n", 20, "-params", f"callback:'{__name__}.RunRecorder'", config=config, env="Acrobot-v1")
    assert (model.target_update_interval, model.batch_size, model._n_updates) == (250, 128, 20)


def test_numeric_strings_give_same_run_as_numbers():
    shared_settings = f"policy: MlpPolicy, learning_starts: 20, callback: {__name__}.RunRecorder"
    numeric_settings = (
        "n_timesteps: 60, n_envs: 2, frame_stack: 3, learning_rate: 0.001, gamma: 0.9, tau: 0.05, batch_size: 10"
    )
    string_settings = (
        "n_timesteps: 6e1, n_envs: '2', frame_stack: 3.0, learning_rate: 1e-3, gamma: 9e-1, tau: 5e-2, batch_size: 1e1"
    )
    weights = []
    for numbers in (numeric_settings, string_settings):
        Path("small.yml").write_text(f"default: {{{shared_settings}, {numbers}}}")
        weights.append(th.nn.utils.parameters_to_vector(train().policy.parameters()))
    assert th.equal(*weights)
    run_script("enjoy", "--no-render", "-n", 5)  # reads frame_stack back from the saved settings


@pytest.mark.parametrize(
    "name, value",
    [("n_timesteps", "50,000"), ("n_envs", 2.5), ("frame_stack", 0), ("learning_rate", "0,001"), ("learning_rate", "exp_0.1")],
)
def test_invalid_number_error_names_setting(name, value):
    write_config(**{name: value})
    with pytest.raises(ValueError, match=f"{name}={value!r}"):
        train()


@pytest.mark.parametrize("text", ["dict(net_arch=[8]", "dict(dueling=\u201cmax\u201d)"])
def test_invalid_expression_error_names_setting(text):
    write_config(policy_kwargs=text)
    with pytest.raises(ValueError, match=r"policy_kwargs=.*a Python expression"):
        train()


@pytest.mark.parametrize("name", ["policy", "n_timesteps"])
def test_missing_setting_error_names_setting(name):
    write_config(**{name: None})
    with pytest.raises(ValueError, match=f"have no `{name}`"):
        train()


def test_trained_agent_continues_with_new_settings():
    write_config(exploration_fraction=0.25, exploration_final_eps=0.05, n_steps=3, learning_rate="lin_1e-3")
    first = train("--save-replay-buffer")
    second = train("-i", "logs/dueling_dqn/CartPole-v1_1/CartPole-v1.zip", "-params", "gamma:0.5")
    assert (RunRecorder.runs[1].first_step, second.num_timesteps, second.gamma) == (60, 120, 0.5)
    assert RunRecorder.runs[1].first_epsilon == pytest.approx(0.05)
    assert second._n_updates > 2 * first._n_updates  # no second warm-up
    assert second.replay_buffer.size() == 120


@pytest.mark.parametrize("blocks, steps", [(["minatar"], 16), (["minatar", "MinAtar/Fake-v1"], 24), ([], 8)])
def test_minatar_games_share_a_block(blocks, steps):
    block = yaml.safe_load(Path("small.yml").read_text())["default"]
    config = {name: block | {"n_timesteps": 8 * index} for index, name in enumerate(["default", *blocks], 1)}
    Path("small.yml").write_text(yaml.dump(config))
    assert train(env="MinAtar/Fake-v1").num_timesteps == steps
    assert Path("logs/dueling_dqn/MinAtar-Fake-v1_1/MinAtar-Fake-v1.zip").is_file()


@pytest.mark.filterwarnings("error:Training and eval env")
@pytest.mark.parametrize("settings", [{}, {"normalize": True}, {"frame_stack": 2, "n_envs": 2}])
def test_evaluation_and_enjoy_are_masked(settings, capsys):
    write_config(**settings)
    train("--eval-freq", 30, env="OneLegal-v0")
    assert np.load("logs/dueling_dqn/OneLegal-v0_1/evaluations.npz")["results"].tolist() == [[10.0] * 5] * 2
    run_script("enjoy", "--no-render", "-n", 30, "--stochastic", env="OneLegal-v0")
    assert "Mean reward: 10.00" in capsys.readouterr().out


def test_videos_and_trials_are_masked(capsys):
    train(env="OneLegal-v0")
    run_script("record_video", "--no-render", "-n", 12, "-o", "videos", env="OneLegal-v0")
    assert len(list(Path("videos").glob("*.mp4"))) == 1
    train(*SEARCH_ARGUMENTS, "--n-trials", 1, env="OneLegal-v0")
    assert "Value:  10.0" in capsys.readouterr().out


def test_other_algorithms_stay_unmasked():
    import rl_zoo3
    from stable_baselines3.common.vec_env import DummyVecEnv

    Path("run").mkdir()
    Path("run/args.yml").write_text("algo: dqn")
    env = rl_zoo3.create_test_env("OneLegal-v0", stats_path="run", should_render=False, hyperparams={"normalize": False})
    assert type(env) is DummyVecEnv


def test_evaluation_uses_the_configurations_env_kwargs():
    write_config(env_kwargs={"reward": 2.0})
    train("--eval-freq", 60, "--eval-episodes", 1, env="OneLegal-v0")
    assert np.load("logs/dueling_dqn/OneLegal-v0_1/evaluations.npz")["results"].tolist() == [[20.0]]


def write_resumable_config(save_path="checkpoints", **settings):
    checkpoints = {"sb3_dueling.ResumableCheckpointCallback": dict(save_freq=1000, save_path=save_path, resume=True)}
    write_config(callback=[checkpoints, f"{__name__}.RunRecorder"], n_timesteps=24, **settings)


def test_changed_seed_is_rejected_unless_save_path_includes_it():
    write_resumable_config()
    train("--seed", 1)
    with pytest.raises(ValueError, match="`seed=1`, and this one 2"):
        train("--seed=2")
    write_resumable_config("seed_{seed}")
    assert [train("--seed", seed)._num_timesteps_at_start for seed in (1, 2, 1)] == [0, 0, 24]


def test_run_with_random_seed_resumes_and_records_original_seed():
    write_resumable_config()
    for _ in range(2):
        run_script("train", "--conf", "small.yml", "--device", "cpu")
    assert [recorder.first_step for recorder in RunRecorder.runs] == [0, 24]
    seeds = [yaml.unsafe_load(path.read_text())["seed"] for path in Path("logs").glob("**/args.yml")]
    assert seeds == [RunRecorder.runs[0].model.seed] * 2


def test_resume_rejects_changed_env():
    write_resumable_config()
    train(env="OneLegal-v0")
    with pytest.raises(ValueError, match="'reward': 2"):
        train("--env-kwargs", "reward:2", env="OneLegal-v0")
    with pytest.raises(ValueError, match="MinAtar/Fake-v1"):
        train(env="MinAtar/Fake-v1")


def test_trained_agent_rejects_changed_policy_kwargs():
    train("-n", 4)
    write_config(policy_kwargs="dict(net_arch=[8], optimizer_kwargs=dict(weight_decay=0.1))")
    with pytest.raises(ValueError, match=r"optimizer_kwargs.*weight_decay"):
        train("-i", "logs/dueling_dqn/CartPole-v1_1/CartPole-v1.zip")


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("a.yml", "", "holds no settings"),
        ("a.yml", "- policy", "holds no settings"),
        ("a.py", "", "holds no settings"),
        ("a.yml", "default: [", "not valid YAML"),
        ("a.yml", "default:", "have no `policy`"),
        ("a.yml", "default: 3", "must hold"),
        ("a.yml", "policy: MlpPolicy", "no block named CartPole-v1 or default"),
        ("a.json", "{}", "is not a .yml"),
    ],
)
def test_invalid_config_error_names_file(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        train(config=name)


@pytest.mark.parametrize("name", ["small.YML", "small.Yaml", "small.PY"])
def test_config_suffix_is_case_insensitive(name):
    blocks = yaml.safe_load(Path("small.yml").read_text())
    Path(name).write_text(f"hyperparams = {blocks}" if name.endswith("PY") else yaml.dump(blocks))
    assert train("-n", 2, config=name).num_timesteps == 2


@pytest.fixture
def mock_hub(monkeypatch):
    """Mock the Hugging Face Hub with a local directory."""
    import huggingface_hub

    class MockApi:
        def create_repo(self, repo_id, **_):
            return repo_id

        def snapshot_download(self, repo_id, local_dir):
            local_dir.mkdir(parents=True, exist_ok=True)

        def upload_folder(self, repo_id, folder_path, commit_message):
            shutil.copytree(folder_path, Path("remote", repo_id))

    def download(repo_id, filename, **_):
        if not (path := Path("remote", repo_id, filename)).exists():
            raise huggingface_hub.errors.RemoteEntryNotFoundError(filename, response=MagicMock())
        return str(path)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub, "HfApi", MockApi)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setenv("TRUST_REMOTE_CODE", "True")


@pytest.mark.parametrize("normalize", [False, True])
def test_agent_round_trips_through_hub(normalize, mock_hub, capsys):
    write_config(normalize=normalize)
    model = train("-n", 24, env="OneLegal-v0")
    run_script("push_to_hub", "-orga", "me", "--no-render", env="OneLegal-v0")
    card = yaml.safe_load(Path("remote/me/dueling_dqn-OneLegal-v0/README.md").read_text().split("---")[1])
    assert card["model-index"][0]["results"][0]["metrics"][0]["value"] == "10.00 +/- 0.00"
    shutil.rmtree("logs")
    run_script("load_from_hub", "-orga", "me", env="OneLegal-v0")
    assert_same_weights(DuelingDoubleDQN.load("logs/dueling_dqn/OneLegal-v0_1/OneLegal-v0.zip"), model)
    run_script("enjoy", "--no-render", "-n", 10, env="OneLegal-v0")
    assert "Mean reward: 10.00" in capsys.readouterr().out


def load_study(storage="study.log", name="study"):
    if storage.endswith(".log"):
        storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(storage))
    return optuna.load_study(storage=storage, study_name=name)


def get_tuned_settings(model):
    names = "gamma batch_size n_steps tau target_update_interval loss prioritized_replay_alpha exploration_max_hold"
    return {name: getattr(model, name) for name in names.split()} | {"rates": [model.lr_schedule(1), model.lr_schedule(0.5)]}


STUDY_ARGUMENTS = ["--storage", "study.log", "--study-name", "study"]


def test_trial_id_uses_trial_settings_and_configured_network():
    extractor = f"get_class_by_name('{__name__}.MarkedExtractor')"
    write_config(target_update_interval=1000, policy_kwargs=f"dict(features_extractor_class={extractor}, dueling='max')")
    train(*SEARCH_ARGUMENTS, *STUDY_ARGUMENTS, "--n-trials", 1)
    for schedule in ("constant", "linear"):
        load_study().enqueue_trial(dict(learning_rate_decay=False, lr_schedule=schedule))
    train(*SEARCH_ARGUMENTS, *STUDY_ARGUMENTS, "--n-trials", 2)
    trials = load_study().trials
    assert [trial.params.get("lr_schedule") for trial in trials] == [None, "constant", "linear"]

    for trial in trials:
        trial_model = RunRecorder.runs[trial.number].model
        trained_model = train(*STUDY_ARGUMENTS, "--trial-id", trial.number)
        assert get_tuned_settings(trained_model) == get_tuned_settings(trial_model)
        for model in (trial_model, trained_model):
            assert (model.tau, model.target_update_interval) == (trial.params["tau"], None)
            assert isinstance(model.q_net.features_extractor, MarkedExtractor)
            assert model.policy_kwargs["dueling"] == "max"
    run_script("enjoy", "--no-render", "-n", 5)


def test_settings_from_the_command_line_are_not_searched():
    model = train(
        *SEARCH_ARGUMENTS,
        *STUDY_ARGUMENTS,
        "--n-trials",
        1,
        "-params",
        "gamma:0.5",
        "target_update_interval:7",
        "learning_rate:0.25",
    )
    assert (model.gamma, model.target_update_interval, model.lr_schedule(0.5)) == (0.5, 7, 0.25)
    assert not {"one_minus_gamma", "tau", "learning_rate", "lr_schedule"} & set(load_study().trials[0].params)


def test_command_line_interval_overrides_trial_tau():
    train(*SEARCH_ARGUMENTS, *STUDY_ARGUMENTS, "--n-trials", 1)
    model = train(*STUDY_ARGUMENTS, "--trial-id", 0, "-params", "target_update_interval:7")
    assert (model.tau, model.target_update_interval) == (1.0, 7)


@pytest.mark.parametrize(
    "settings",
    [
        {"prioritized_replay": False},
        {"replay_buffer_class": "get_class_by_name('stable_baselines3.common.buffers.ReplayBuffer')"},
    ],
)
def test_priority_settings_are_not_searched_without_prioritized_replay(settings):
    write_config(**settings)
    train(*SEARCH_ARGUMENTS, *STUDY_ARGUMENTS, "--n-trials", 1)
    assert not any(name.startswith("prioritized") for name in load_study().best_trial.params)


def test_invalid_trial_id_is_rejected():
    with pytest.raises(ValueError, match="needs the --storage and --study-name"):
        train("--trial-id", 0)
    train(*SEARCH_ARGUMENTS, *STUDY_ARGUMENTS, "--n-trials", 1)
    with pytest.raises(ValueError, match="has no trial 1"):
        train(*STUDY_ARGUMENTS, "--trial-id", 1)


@pytest.mark.parametrize("storage", ["study.log", os.environ.get("SB3_DUELING_TEST_POSTGRES")], ids=["journal", "postgresql"])
def test_workers_share_study_and_killed_worker_loses_only_its_trial(storage):
    if storage is None:
        pytest.skip("set SB3_DUELING_TEST_POSTGRES to the URL of a database, as .ci/run does")
    name = f"study-{uuid.uuid4()}"
    study = ["--storage", storage, "--study-name", name]
    worker_settings = [f"callback:'{__name__}.BlockSecondTrialCallback'", "accelerate:False"]
    arguments = ["--conf", "small.yml", "--device", "cpu", "--seed", 2, *SEARCH_ARGUMENTS, *study, "-params", *worker_settings]
    # Not forked: autograd raises an error in the child if an earlier test has started its device threads.
    worker = subprocess.Popen([sys.executable, "-m", "rl_zoo3.train", *build_arguments(*arguments)])
    deadline = time.monotonic() + 300
    try:
        while not Path("blocked").exists():
            assert worker.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
        train(*SEARCH_ARGUMENTS, *study, "--n-trials", 2)
        assert worker.poll() is None
    finally:
        worker.kill()
        worker.wait()
    train(*SEARCH_ARGUMENTS, *study, "--n-trials", 1, "--seed", 1)

    final_study = load_study(storage, name)
    assert [trial.state.name for trial in final_study.trials] == ["COMPLETE", "RUNNING", "COMPLETE", "COMPLETE", "COMPLETE"]
    best_trial = final_study.best_trial
    assert train(*study, "--trial-id", best_trial.number).tau == best_trial.params["tau"]


def test_only_trial_0_has_default_config():
    expected = train().get_config().to_dict()
    train(*SEARCH_ARGUMENTS, "--n-trials", 3)
    # The zoo does not seed the models of trials.
    configs = [recorder.model.get_config().to_dict() | dict(seed=0) for recorder in RunRecorder.runs[1:]]
    assert configs[0] == expected
    assert len({config["gamma"] for config in configs}) == 3


def test_search_runs_all_trials_with_documented_checkpoint_block():
    page = (Path(__file__).parents[2] / "docs" / "saving.md").read_text()
    blocks = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    Path("small.yml").write_text(yaml.dump(blocks))
    run_script("train", "--conf", "small.yml", "-n", 20, *SEARCH_ARGUMENTS, *STUDY_ARGUMENTS, "--n-trials", 2)
    assert [trial.state.name for trial in load_study().trials] == ["COMPLETE", "COMPLETE"]
    assert not Path("checkpoints").exists()


def test_default_block_trains_and_enjoys_on_dict_env(monkeypatch, capsys):
    spec = gym.envs.registration.EnvSpec("Dict-v0", lambda: RandomEnv(SPACES["dict"]))
    monkeypatch.setitem(gym.registry, "Dict-v0", spec)
    run_script("train", "-n", 24, "-params", "learning_starts:8", f"callback:'{__name__}.RunRecorder'", env="Dict-v0")
    model = RunRecorder.runs[-1].model
    assert model.policy_class is model.policy_aliases["MultiInputPolicy"]
    assert model._n_updates > 0
    run_script("enjoy", "--no-render", "-n", 20, env="Dict-v0")
    assert "Mean reward" in capsys.readouterr().out


@pytest.mark.parametrize("learning_rate", [0.002, "2e-3"])
def test_numeric_learning_rate_reaches_model_as_float(learning_rate):
    write_config(learning_rate=learning_rate)
    config = train("-n", 2).get_config()
    assert type(config.learning_rate) is float
    assert config.learning_rate == 0.002


def build_atari_model(config, **hyperparams):
    from rl_zoo3.exp_manager import ExperimentManager

    options = dict(config=config, hyperparams=hyperparams, eval_freq=-1, device="cpu", verbose=0)
    manager = ExperimentManager(Namespace(), "dueling_dqn", "PongNoFrameskip-v4", "logs", **options)
    model, _ = manager.setup_experiment()
    model.env.close()
    return model


def test_make_native_creates_one_gymnasium_env_and_all_monitor_files(monkeypatch):
    atari_env_class = pytest.importorskip("ale_py.env").AtariEnv
    load_game = atari_env_class.load_game
    created_envs = set()

    def record_env(env):
        created_envs.add(env)
        load_game(env)

    monkeypatch.setattr(atari_env_class, "load_game", record_env)
    model = build_atari_model("sb3_dueling.zoo.atari_cpu", n_envs=3)
    assert len(created_envs) == 1
    assert model.n_envs == 3
    assert sorted(path.name for path in Path("logs").rglob("*.csv")) == [f"{rank}.monitor.csv" for rank in range(3)]


@pytest.mark.parametrize("recipe", ["atari_cpu", "atari_cpu_long", "atari_fast"])
def test_atari_recipe_loads_by_module_name_and_builds_model(recipe):
    pytest.importorskip("ale_py")
    module_name = f"sb3_dueling.zoo.{recipe}"
    block = importlib.import_module(module_name).hyperparams["atari"]
    assert block == yaml.safe_load((Path(__file__).parents[2] / "hyperparams" / f"{recipe}.yml").read_text())["atari"]
    model = build_atari_model(module_name, n_envs=2)
    assert type(model.env.unwrapped).__name__ == "AtariVecEnv"
    assert model.policy_class is model.policy_aliases[block["policy"]]
    assert model.batch_size == block["batch_size"]


def test_game_trains_by_self_play_and_evaluates_against_opponent(capsys):
    pytest.importorskip("pettingzoo")
    env_id = "PettingZoo/TicTacToe-v3"
    write_config(policy="MultiInputPolicy", env_kwargs=dict(n_opening_moves=1))
    model = train("--eval-freq", 30, "--eval-episodes", 20, env=env_id)
    assert model.replay_buffer.sample(64).discounts.min() < 0
    directory = Path("logs/dueling_dqn/PettingZoo-TicTacToe-v3_1")
    evaluations = np.load(directory / "evaluations.npz")
    assert evaluations["results"].min() == -1 and evaluations["ep_lengths"].max() <= 5
    np.testing.assert_array_equal(evaluations["successes"], evaluations["results"] > 0)

    capsys.readouterr()
    run_script("enjoy", "--no-render", "-n", 60, "--env-kwargs", f"opponent:'{directory}/best_model.zip'", env=env_id)
    assert "Episode Reward: -1" in capsys.readouterr().out
    with pytest.raises(ValueError, match=r"opponent='missing\.zip'"):
        gym.make(env_id, opponent="missing.zip")


def test_registered_game_can_be_optimized():
    pettingzoo = pytest.importorskip("pettingzoo")
    from sb3_dueling.zoo.games import register_game

    register_game("Game-v0", lambda **kwargs: pettingzoo.make("aec", "classic/connect_four-v3", **kwargs))
    write_config(policy="MultiInputPolicy")
    model = train(*SEARCH_ARGUMENTS, "--n-trials", 1, "--n-evaluations", 1, env="Game-v0")
    assert model.replay_buffer.sample(64).discounts.min() < 0
