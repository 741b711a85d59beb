"""Training on an offline dataset."""

import io
import pickle

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces
from helpers import (
    BRANCHED,
    FLAT,
    SPACES,
    STABLE_ADAM_KWARGS,
    VECTOR,
    Counter,
    Puzzle,
    RandomEnv,
    make_small_model,
    train_and_compare,
    window,
)
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dueling import DuelingDoubleDQN, ResumableCheckpointCallback, td
from sb3_dueling.batch import map_arrays
from sb3_dueling.data import episodes_from_table
from sb3_dueling.export import export_onnx
from sb3_dueling.offline.dataset import transfer_dataset
from sb3_dueling.replay import PrioritizedReplayBuffer


def record_episodes(env, n_episodes, policy=None):
    episodes = []
    env.action_space.seed(0)
    for seed in range(n_episodes):
        observations = [env.reset(seed=seed)[0]]
        steps = []
        while not (steps and any(steps[-1][2:])):
            action = policy(observations[-1]) if policy else env.action_space.sample()
            observation, *outcome, _ = env.step(action)
            observations.append(observation)
            steps.append((action, *outcome))
        fields = zip(("actions", "rewards", "terminations", "truncations"), zip(*steps, strict=True), strict=True)
        episodes.append(dict(fields, observations=map_arrays(lambda *rows: np.array(rows), *observations)))
    return episodes


def test_cql_penalty_matches_expected_value():
    q_values = th.tensor([[3.0, 3.0], [-50.0, 9.0]])
    allowed = th.tensor([[True, False]] * 2)
    assert td.compute_cql_penalty(q_values, allowed).tolist() == pytest.approx([td.TEMPERATURE * np.log(2), 59], rel=1e-5)


def test_n_step_windows_stop_at_episode_ends():
    episodes = record_episodes(Counter(2, lambda *_: 1.0), 1) + record_episodes(
        Counter(2, lambda *_: 4.0, time_limit=True, first_episode=2), 1
    )
    dataset = (
        make_small_model(Counter(), n_steps=3)
        .add_episodes(episodes)
        .add_episodes(episodes)
        .learn_offline(1)
        .replay_buffer.offline_dataset
    )
    expected = [(1.5, 0.25, 1, 102), (1, 0.5, 1, 102), (6, 0.25, 0, 202), (4, 0.5, 0, 202)]
    assert [window(dataset, row) for row in range(8)] == expected * 2


@pytest.mark.parametrize("space", ["discrete", "matrix", "dict", "image", "dict_image"])
def test_dataset_is_not_overwritten_by_online_steps(space):
    episodes = record_episodes(RandomEnv(SPACES[space]), 5)
    model = make_small_model(make_vec_env(lambda: RandomEnv(SPACES[space]), 3), buffer_size=12, learning_starts=4)
    dataset = model.add_episodes(episodes).learn_offline(3).learn(60).replay_buffer.offline_dataset
    assert dataset.rewards[: dataset.pos, 0].tolist() == pytest.approx(
        [reward for episode in episodes for reward in episode["rewards"]]
    )
    assert np.isfinite(model.logger.name_to_value["train/loss"])


@pytest.mark.parametrize("space", [spaces.Discrete(3, start=2), FLAT, BRANCHED])
@pytest.mark.parametrize("n_online", [0, 200])
def test_numba_backend_matches_eager(space, n_online):
    models = [
        make_small_model(
            RandomEnv(VECTOR, space), policy_kwargs=STABLE_ADAM_KWARGS, accelerate=accelerate, learning_starts=1000
        )
        for accelerate in (True, False)
    ]
    train_and_compare(*(model.add_episodes(record_episodes(RandomEnv(VECTOR, space), 9)).learn(n_online) for model in models))


def test_dataset_sets_reward_and_observation_scales():
    model = (
        make_small_model(Counter())
        .add_episodes(record_episodes(Counter(4, lambda *_: 800.0, first_episode=50), 3))
        .learn_offline(1)
    )
    assert model.q_net.reward_scale == 800 and model.q_net.scaler.shift.item() == pytest.approx(5101.5, abs=1)


def test_dataset_initializes_vec_normalize():
    env = VecNormalize(make_vec_env(Counter), gamma=0.5)
    make_small_model(env).add_episodes(record_episodes(Counter(2, lambda *_: 4.0), 2)).learn_offline(1)
    assert (env.obs_rms.mean.item(), env.ret_rms.mean) == pytest.approx((150.5, 5), rel=1e-3)


@pytest.mark.parametrize("seed", range(2))
def test_learn_offline_selects_best_dataset_action(seed):
    """All logged rewards are negative, so an untrained value near 0 would be the maximum."""
    env = Puzzle(spaces.Discrete(6), lambda sign, action: -10 + sign * action)
    rng = np.random.default_rng(seed)
    model = DuelingDoubleDQN("MlpPolicy", env, seed=seed)
    model.add_episodes(record_episodes(env, 300, lambda _: rng.choice([1, 2, 3], p=[0.2, 0.6, 0.2]))).learn_offline(1500)
    observations = np.float32([[-1], [1]])
    assert model.predict(observations, deterministic=True)[0].tolist() == [1, 3]
    assert model.q_values(observations).max(1) == pytest.approx([-11, -7], abs=1.5)
    assert model.num_timesteps == 0


@pytest.mark.parametrize("reloads", [False, True])
def test_online_learning_improves_offline_policy(reloads, tmp_path):
    env = Puzzle(spaces.Discrete(6), lambda _, action: [-5, -5, 1, -5, 2, -5][action])
    model = DuelingDoubleDQN("MlpPolicy", env, seed=0).add_episodes(record_episodes(env, 200, lambda _: 2)).learn_offline(500)
    if reloads:
        model.save(tmp_path / "model")
        model = DuelingDoubleDQN.load(tmp_path / "model", env)
    model.learn(4000)
    assert (model.replay_buffer.actions[:200] == 2).mean() > 0.7
    assert model.predict(np.float32([[-1], [1]]), deterministic=True)[0].tolist() == [4, 4]


def test_learn_offline_keeps_custom_exploration():
    model = (
        make_small_model(Counter(), exploration_initial_eps=0.9).add_episodes(record_episodes(Counter(), 1)).learn_offline(1)
    )
    assert model.exploration_schedule(1.0) == pytest.approx(0.9)


def test_learn_offline_follows_target_update_interval():
    model = make_small_model(Counter(), target_update_interval=5).add_episodes(record_episodes(Counter(), 2))
    for n_steps, is_equal in ((4, False), (1, True)):
        model.learn_offline(n_steps)
        assert all(map(th.equal, model.q_net.parameters(), model.q_net_target.parameters())) == is_equal


def test_buffer_files_and_checkpoints_keep_dataset(tmp_path):
    model = make_small_model(Counter()).add_episodes(record_episodes(Counter(), 3))
    make_small_model(Counter()).learn(8).save_replay_buffer(tmp_path / "no_dataset")
    model.load_replay_buffer(tmp_path / "no_dataset")
    model.learn(40, ResumableCheckpointCallback(20, tmp_path / "run"))
    resumed = make_small_model(Counter()).learn(40, ResumableCheckpointCallback(20, tmp_path / "run", resume=True))
    assert resumed.replay_buffer.offline_dataset.n_stored == 30


def test_invalid_episodes_leave_dataset_empty():
    model = make_small_model(Counter())
    episodes = record_episodes(Counter(), 2)
    with pytest.raises(ValueError, match="Episode 1"):
        model.add_episodes([episodes[0], episodes[1] | dict(rewards=[np.nan] * 10)])
    with pytest.raises(ValueError, match="no offline dataset"):
        model.learn_offline(5)
    with pytest.raises(ValueError, match="ReplayBuffer cannot store an offline dataset"):
        make_small_model(Counter(), replay_buffer_class=ReplayBuffer).add_episodes(episodes)


def test_dataset_masks_apply_to_target():
    env = gym.make(next(name for name in gym.registry if name.startswith("Taxi")))
    (episode,) = record_episodes(env, 1, lambda state: np.flatnonzero(env.unwrapped.action_mask(state))[0])
    masks = np.array([env.unwrapped.action_mask(state) for state in episode["observations"]])
    model = make_small_model(env, n_steps=1).add_episodes([episode | dict(infos=dict(action_mask=masks))]).learn_offline(2)
    batch, _ = model.replay_buffer.offline_dataset.sample_batch(30)
    indices = model.replay_buffer.offline_dataset.last_indices
    assert batch.next_masks.tolist() == (masks[indices + 1] == 1).tolist()


@pytest.mark.filterwarnings("error:The model was trained under VecNormalize")  # raised, so that no export runs
def test_offline_model_requires_its_vec_normalize(tmp_path):
    episodes = record_episodes(Counter(), 2)
    make_small_model(VecNormalize(make_vec_env(Counter))).add_episodes(episodes).learn_offline(1).save(tmp_path / "model")
    model = DuelingDoubleDQN.load(tmp_path / "model")
    with pytest.raises(UserWarning, match="VecNormalize"):
        export_onnx(model, io.BytesIO())
    with pytest.raises(ValueError, match="VecNormalize"):
        model.add_episodes(episodes).learn_offline(1)


def test_saved_dataset_loads_with_any_n_envs_and_replaces_no_other(tmp_path):
    make_small_model(Counter()).add_episodes(record_episodes(Counter(), 3)).save_replay_buffer(tmp_path / "dataset")
    model = make_small_model(make_vec_env(Counter, 4))
    model.load_replay_buffer(tmp_path / "dataset")
    model.add_episodes(record_episodes(Counter(), 1)).learn(40)
    with pytest.raises(ValueError, match="dataset of 40 steps"):
        model.load_replay_buffer(tmp_path / "dataset")
    model.replay_buffer = model._create_buffer()
    assert model.learn(40).replay_buffer.offline_dataset.n_stored == 40


@pytest.mark.parametrize("index", [0, -1], ids=["first_observation", "final_observation"])
def test_load_replay_buffer_rejects_dataset_with_other_observations(index, tmp_path):
    episodes = record_episodes(Counter(), 2)
    make_small_model(Counter()).add_episodes(episodes).save_replay_buffer(tmp_path / "buffer")
    make_small_model(Counter()).add_episodes(episodes).load_replay_buffer(tmp_path / "buffer")
    episodes[1]["observations"][index] += 0.5
    model = make_small_model(Counter()).add_episodes(episodes)
    dataset = model.replay_buffer.offline_dataset
    with pytest.raises(ValueError, match="offline dataset of 20 steps"):
        model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer.offline_dataset is dataset


@pytest.mark.parametrize("index", [0, 1], ids=["first_mask", "next_mask"])
def test_load_replay_buffer_rejects_dataset_with_other_masks(index, tmp_path):
    (episode,) = record_episodes(Counter(2), 1, lambda _: 0)
    masks = np.ones((3, 2), bool)
    episode["infos"] = dict(action_mask=masks)
    make_small_model(Counter()).add_episodes([episode]).save_replay_buffer(tmp_path / "buffer")
    make_small_model(Counter()).add_episodes([episode]).load_replay_buffer(tmp_path / "buffer")
    masks[index, 1] = False
    with pytest.raises(ValueError, match="offline dataset of 2 steps"):
        make_small_model(Counter()).add_episodes([episode]).load_replay_buffer(tmp_path / "buffer")


def test_format_3_dataset_without_first_masks_equals_its_episodes():
    (episode,) = record_episodes(Counter(2), 1, lambda _: 0)
    episode["infos"] = dict(action_mask=np.array([[True, False]] * 3))
    buffer, loaded = (make_small_model(Counter()).add_episodes([episode]).replay_buffer for _ in range(2))
    state = loaded.offline_dataset.__getstate__()
    state["steps"] = state.pop("columns")
    state["steps"]["breaks"] = state["steps"].pop("discontinuities")
    del state["steps"]["masks"]
    loaded.offline_dataset = PrioritizedReplayBuffer.__new__(PrioritizedReplayBuffer)
    loaded.offline_dataset.__setstate__(state | dict(format_version=3))
    assert loaded.offline_dataset.columns["masks"][0].all()
    transfer_dataset(buffer, pickle.loads(pickle.dumps(loaded)))


def test_table_masks_apply_unless_masking_is_disabled():
    table = pd.DataFrame(dict(obs=[1, 2, 3], action=[0, 1, 0], reward=1, action_mask_0=[1, 0, 1], action_mask_1=[0, 1, 1]))
    for episodes in (episodes_from_table(table), list(episodes_from_table(table))):
        dataset = make_small_model(Counter()).add_episodes(episodes).replay_buffer.offline_dataset
        assert dataset.columns["next_masks"][:2, 0].tolist() == [[False, True], [True, True]]
    with pytest.raises(ValueError, match=r"Row 1, column 'action'.*use_masking"):
        make_small_model(Counter()).add_episodes(episodes_from_table(table.assign(action=0)))
    model = make_small_model(Counter(), use_masking=False).add_episodes(episodes_from_table(table.assign(action=0)))
    assert "masks" not in model.replay_buffer.offline_dataset.columns


def test_shuffled_table_requires_order_column():
    table = pd.DataFrame(dict(obs=range(6), action=0, reward=1, shift=range(6))).sample(frac=1, random_state=0)
    with pytest.raises(ValueError, match="shuffled"):
        episodes_from_table(table)
    assert episodes_from_table(table, step="shift")[0]["observations"].tolist() == list(range(6))


@pytest.mark.parametrize(("handles_timeouts", "expected_discount"), [(True, 0.5), (False, 0)])
def test_dataset_follows_handle_timeout_termination(handles_timeouts, expected_discount):
    env = Counter(length=1, time_limit=True)
    model = make_small_model(env, replay_buffer_kwargs=dict(handle_timeout_termination=handles_timeouts))
    dataset = model.add_episodes(record_episodes(env, 3)).learn_offline(1).replay_buffer.offline_dataset
    assert dataset.sample_batch(8)[0].discounts.tolist() == [expected_discount] * 8
