"""Files that earlier releases wrote must load without loss. Never rewrite them: a new format gets a new directory."""

import copy
import pickle
import shutil

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TransformReward
from helpers import FIXTURES, SPACES, RandomEnv, make_small_model, requires_lz4
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_dueling import DuelingDoubleDQN, ResumableCheckpointCallback, resume
from sb3_dueling.networks import BoardScaler
from sb3_dueling.schedules import InverseSqrtSchedule
from sb3_dueling.serialization import snapshots
from sb3_dueling.serialization.migrations import migrate_model


class MaskedEnv(RandomEnv):
    def action_masks(self):
        return np.arange(3) != self.steps % 3


ENV_FACTORIES = dict(
    vector=lambda: VecNormalize(make_vec_env(MaskedEnv, 2, seed=0)),
    frames=lambda: VecFrameStack(make_vec_env(lambda: RandomEnv(spaces.Box(0, 255, (1, 16, 16), np.uint8)), seed=0), 2),
    discrete=lambda: make_vec_env(lambda: RandomEnv(spaces.MultiDiscrete([5])), seed=0),
    scaled=lambda: make_vec_env(lambda: RandomEnv(spaces.Box(0, 1000, (2,), np.int32)), seed=0),
    logged=lambda: make_vec_env(lambda: RandomEnv(action_space=spaces.MultiDiscrete([5, 7], start=[1, -3])), seed=0),
    flat=lambda: make_vec_env(lambda: RandomEnv(action_space=spaces.MultiBinary(5)), seed=0),
    quantile=lambda: VecFrameStack(make_vec_env(lambda: MaskedEnv(spaces.Box(0, 255, (1, 16, 16), np.uint8)), seed=0), 2),
    # Its rewards expand the outputs, and its observations have an origin.
    history=lambda: make_vec_env(
        lambda: TransformReward(
            RandomEnv(spaces.Box(1e9, 1e9 + 1, (2,), np.float64)), lambda reward: -1e4 if reward > 2 else 1
        ),
        seed=0,
    ),
)
FIXTURE_DIRECTORIES = dict(
    vector=FIXTURES / "v1" / "checkpoints" / "checkpoint_1_40_steps",
    frames=FIXTURES / "v1" / "frames",
    discrete=FIXTURES / "v2" / "checkpoints" / "checkpoint_1_40_steps",
    scaled=FIXTURES / "v3" / "checkpoints" / "checkpoint_1_40_steps",
    logged=FIXTURES / "v3" / "logged",
    flat=FIXTURES / "v3" / "flat",
    quantile=FIXTURES / "v4" / "checkpoints" / "checkpoint_1_40_steps",
    history=FIXTURES / "v4" / "history",
)


def load_fixture(name):
    """Return the model, and the contents of its files as read through the public interface."""
    model = DuelingDoubleDQN.load(FIXTURE_DIRECTORIES[name] / "model.zip", ENV_FACTORIES[name](), device="cpu")
    model.load_replay_buffer(FIXTURE_DIRECTORIES[name] / "replay_buffer.pkl")
    np.random.seed(0)
    sample = model.replay_buffer.sample(12)
    fields = {field: np.asarray(value) for field, value in sample._asdict().items() if value is not None}
    if (dataset := model.replay_buffer.offline_dataset) is not None:
        fields["logged_rewards"] = dataset.rewards[: dataset.pos]
    moments = [state["exp_avg"].sum().item() for state in model.policy.optimizer.state.values()]
    # With a history, the samples are the network's inputs.
    q_values = (
        model.q_values(fields["observations"]) if model.history_length == 1 else model.q_net(sample.observations).detach()
    )
    return model, dict(fields, q_values=q_values, moments=moments, steps=model.num_timesteps)


def test_format_4_checkpoint_resumes(tmp_path):
    model = resume(
        shutil.copytree(FIXTURE_DIRECTORIES["quantile"].parent, tmp_path / "run"), ENV_FACTORIES["quantile"](), device="cpu"
    )
    assert (model._num_timesteps_at_start, model.num_timesteps, model.q_net.n_quantiles) == (40, 80, 3)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[requires_lz4] if name == "frames" else []) for name in ENV_FACTORIES]
)
def test_models_and_buffers_load_and_continue_training(name):
    model, actual = load_fixture(name)
    expected = np.load(next(FIXTURES.glob(f"*/{name}.npz")))
    for field in expected:
        np.testing.assert_allclose(actual[field], expected[field], atol=1e-5, err_msg=field)
    before = model._n_updates
    assert model.learn(16, reset_num_timesteps=False)._n_updates > before


def test_scalar_is_fitted_flag_applies_to_all_channels():
    network = make_small_model(RandomEnv(spaces.Box(0, 255, (3, 36, 36), np.uint8)), policy="CnnPolicy").q_net
    state = network.state_dict()
    del state["features_extractor.scaler.is_fitted"]
    network.load_state_dict(state | {"features_extractor.scaler.has_varied": th.tensor(True)})
    assert network.features_extractor.scaler.is_fitted.flatten().tolist() == [1, 1, 1]


@pytest.mark.parametrize("policy", ["GridPolicy", "MultiInputPolicy"])
def test_state_dict_without_board_scaler_leaves_boards_unscaled(policy):
    board = spaces.Box(0, 1, (5, 5, 2))
    model = make_small_model(RandomEnv(board if policy == "GridPolicy" else spaces.Dict(board=board)), policy=policy)
    model.policy.load_state_dict({key: value for key, value in model.policy.state_dict().items() if ".scaler." not in key})
    (scaler,) = (module for module in model.q_net.modules() if isinstance(module, BoardScaler))
    assert (scaler.shift.tolist(), scaler.scale.tolist(), scaler.is_fitted.tolist()) == ([0, 0], [1, 1], [1, 1])


def test_format_1_model_keeps_using_masks():
    model = DuelingDoubleDQN.load(FIXTURE_DIRECTORIES["vector"] / "model.zip", device="cpu")
    assert model.use_masking and model.used_masks


def test_format_1_checkpoint_resumes(tmp_path):
    model = resume(shutil.copytree(FIXTURES / "v1" / "checkpoints", tmp_path / "run"), ENV_FACTORIES["vector"](), device="cpu")
    assert (model._num_timesteps_at_start, model.num_timesteps) == (40, 80)
    assert model.get_vec_normalize_env().obs_rms.count > 80


@pytest.mark.parametrize("name", ["vector", "discrete", "scaled"])
def test_script_with_resume_finishes_checkpoint(name, tmp_path):
    callback = ResumableCheckpointCallback(
        1000, shutil.copytree(FIXTURE_DIRECTORIES[name].parent, tmp_path / "run"), resume=True
    )
    saved = DuelingDoubleDQN.load(FIXTURE_DIRECTORIES[name] / "model.zip", device="cpu")
    script_model = DuelingDoubleDQN(
        "MlpPolicy", ENV_FACTORIES[name](), gamma=saved.gamma, policy_kwargs=saved.policy_kwargs, device="cpu"
    )
    model = script_model.learn(80, callback)
    assert (model._num_timesteps_at_start, model.num_timesteps) == (40, 80) and model._n_updates > saved._n_updates
    assert (model.loss, model.scale_rewards) == (("mse", True) if name == "scaled" else ("huber", False))


@pytest.mark.parametrize("name", ["vector", "discrete", "scaled"])
def test_script_accepts_checkpoint_continued_by_resume(name, tmp_path):
    directory = shutil.copytree(FIXTURE_DIRECTORIES[name].parent, tmp_path / "run")
    resumed_model = resume(directory, ENV_FACTORIES[name](), device="cpu")
    script_model = DuelingDoubleDQN(
        "MlpPolicy", ENV_FACTORIES[name](), seed=0, policy_kwargs=resumed_model.policy_kwargs, device="cpu"
    )
    assert script_model.learn(80, ResumableCheckpointCallback(1000, directory, resume=True))._num_timesteps_at_start == 80


def test_format_1_disables_advantage_learning_and_round_robin():
    def load_settings(**options):
        model = DuelingDoubleDQN.load(FIXTURE_DIRECTORIES["frames"] / "model.zip", device="cpu", **options)
        return model.advantage_learning, model.exploration_round_robin

    assert load_settings() == (0, False)
    assert load_settings(advantage_learning=0.5, custom_objects=dict(exploration_round_robin=True)) == (0.5, True)


@pytest.mark.parametrize("is_custom", [False, True])
def test_migration_replaces_only_the_default_schedule_for_epsilon(is_custom):
    data = load_from_zip_file(FIXTURE_DIRECTORIES["discrete"] / "model.zip", device="cpu")[0]
    data["_defaulted"]["exploration_fraction"] = data["exploration_fraction"]
    custom_schedule = LinearSchedule(0.3, 0.2, 0.9)
    schedule = migrate_model(data | dict(exploration_schedule=custom_schedule) if is_custom else data)["exploration_schedule"]
    assert schedule is custom_schedule if is_custom else type(schedule) is InverseSqrtSchedule


def test_format_2_keeps_advantage_learning_round_robin_and_action_counts(tmp_path):
    model = resume(
        shutil.copytree(FIXTURES / "v2" / "checkpoints", tmp_path / "run"), ENV_FACTORIES["discrete"](), device="cpu"
    )
    assert (model._num_timesteps_at_start, model.advantage_learning, model.exploration_round_robin) == (40, 0.5, True)
    saved = pickle.loads((FIXTURE_DIRECTORIES["discrete"] / snapshots.STATE_FILENAME).read_bytes())["progress"]["_turns"]
    assert set(model._actor.exploration.get_count_table()[:, 0] - 1) == saved.keys() != set()


@pytest.mark.parametrize("name", ["box", "dict", "dict_image", "image", "board"])
@pytest.mark.parametrize("directory", sorted(FIXTURES.glob("*/default_networks")), ids=lambda directory: directory.parent.name)
def test_default_networks_of_each_policy_keep_their_q_values(directory, name):
    model = DuelingDoubleDQN.load(directory / name, device="cpu")
    space = copy.deepcopy(SPACES[name])
    space.seed(0)
    actual = [model.q_values(space.sample()) for _ in range(3)]
    np.testing.assert_allclose(actual, np.load(directory / "q_values.npz")[name], rtol=1e-4, atol=1e-5)
