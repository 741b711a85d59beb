"""Actions with several parts."""

import io
from itertools import product

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from helpers import (
    BRANCHED,
    FLAT,
    STABLE_ADAM_KWARGS,
    VECTOR,
    Puzzle,
    RandomEnv,
    assert_same_weights,
    make_small_model,
    train_and_compare,
)
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_dueling import DuelingDoubleDQN, td
from sb3_dueling.actions import ActionEncoding
from sb3_dueling.batch import Batch
from sb3_dueling.evaluation import GreedyEvaluator
from sb3_dueling.export import export_onnx
from sb3_dueling.learners import StepSettings
from sb3_dueling.learners.eager import EagerLearner
from sb3_dueling.plots import plot_episode, saliency_maps

ACTION_SPACES = dict(
    flat=FLAT,
    branched=BRANCHED,
    one_part=spaces.MultiDiscrete([4], start=[2]),
    few_flags=spaces.MultiBinary(3),
    grid_of_flags=spaces.MultiBinary([2, 4]),
    grid=spaces.MultiDiscrete([[2, 3], [4, 5]], dtype=np.int32),
)
parametrize_action_space = pytest.mark.parametrize("space", ACTION_SPACES.values(), ids=ACTION_SPACES)


class MaskedEnv(RandomEnv):
    """Each part alternates its legal choices, and an illegal one fails an assertion."""

    def action_masks(self):
        sizes = ActionEncoding(self.action_space).part_sizes
        return np.concatenate([(np.arange(size) + self.steps) % 2 == 0 if size > 1 else [True] for size in sizes])

    def step(self, action):
        encoding = ActionEncoding(self.action_space)
        assert self.action_masks()[encoding.part_offsets + action.ravel() - encoding.part_starts].all()
        return super().step(action)


def test_output_count_is_sum_of_part_sizes():
    assert ActionEncoding(spaces.MultiDiscrete([9] * 5)).branch_offsets == (0, 9, 18, 27, 36, 45)
    assert ActionEncoding(spaces.MultiBinary(100)).n_outputs == 200
    assert ActionEncoding(spaces.MultiBinary(5)).branch_offsets == (0, 32)


@parametrize_action_space
@pytest.mark.parametrize("array", [np.array, th.tensor])
def test_env_actions_round_trip_through_indices(space, array):
    actions = array(np.array([space.sample() for _ in range(20)], np.int64))
    encoding = ActionEncoding(space)
    assert encoding.to_env(encoding.from_env(actions)).tolist() == actions.tolist()


def test_compute_choice_values():
    assert ActionEncoding(FLAT).compute_choice_values(th.tensor([[1.0, 6, 2, 4, 3, 5]])).tolist() == [[6, 5, 4, 6, 5]]
    # The best action has (8 + 4) / 2.
    values = ActionEncoding(spaces.MultiDiscrete([2, 17]), 1).compute_choice_values(th.tensor([[8.0, 2, 4, 1] + [0] * 15]))
    assert values[0, :5].tolist() == [6, 3, 6, 4.5, 4]


@pytest.mark.parametrize("convert", [np.asarray, th.as_tensor])
@pytest.mark.parametrize("seed", range(5))
def test_map_branches_matches_a_loop(seed, convert):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 4, 8)
    encoding = ActionEncoding(spaces.MultiDiscrete(sizes), max_flat_actions=1)
    values = rng.random((3, encoding.n_outputs))
    actions = rng.integers(sizes, size=(3, 8))
    expected = np.stack(
        [
            td.gather_action_values(*pair)
            for pair in zip(np.split(values, encoding.part_offsets[1:], 1), actions.T, strict=True)
        ],
        1,
    )
    np.testing.assert_array_equal(
        encoding.map_branches(td.gather_action_values, convert(values), actions=convert(actions)), expected
    )


def test_branched_loss_matches_expected_value():
    space = spaces.MultiDiscrete([2, 3])
    model = make_small_model(RandomEnv(VECTOR, space), policy_kwargs=dict(max_flat_actions=1, dueling=False, gap_gain=1))
    for network, outputs in ((model.q_net, [1.0, 5, 9, 0, 3]), (model.q_net_target, [9.0, 4, 50, 7, 8])):
        network.q_net[-1].weight.data.zero_()
        network.q_net[-1].bias.data.copy_(th.tensor(outputs))
    observations = np.zeros((1, 3), np.float32)
    next_masks = np.array([[True, True, False, True, True]])
    batch = Batch(observations, np.array([[0, 2]]), observations, *np.float32([[1], [0.5], [1]]), next_masks)
    result = EagerLearner(model.policy).step(batch, StepSettings("double", 0.0, "mse", 10, 0))()
    # Q is (1 + 3) / 2, the best Q is (5 + 9) / 2, and the target is 1 + (4 + 8) / 4.
    assert (result.q_mean, result.gaps.item(), result.td_errors.item(), result.loss) == (2, 5, -2, 4)


def test_operation_count_of_an_update_is_independent_of_the_branch_count():
    def count_operations(n_parts):
        model = make_small_model(RandomEnv(VECTOR, spaces.MultiBinary(n_parts)), accelerate=False).learn(24)
        with th.profiler.profile() as profiler:
            model.train(1, 8)
        return len(profiler.events())

    assert count_operations(4000) < 1.1 * count_operations(40)


@pytest.mark.parametrize("seed", range(3))
def test_flat_head_finds_the_best_pair(seed):
    payoffs = np.random.default_rng(seed).random((6, 6))
    env = Puzzle(spaces.MultiDiscrete([6, 6]), lambda _, action: payoffs[tuple(action)])
    action, _ = DuelingDoubleDQN("MlpPolicy", env, seed=seed).learn(4000).predict(np.float32([1]), deterministic=True)
    assert payoffs[tuple(action)] == payoffs.max()


@pytest.mark.parametrize(("max_flat_actions", "n_outputs"), [(1, 30), (225, 225)])
def test_max_flat_actions_selects_the_head(max_flat_actions, n_outputs, tmp_path):
    env = MaskedEnv(VECTOR, spaces.MultiDiscrete([15, 15]))
    model = make_small_model(env, policy_kwargs=dict(max_flat_actions=max_flat_actions)).learn(40)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = DuelingDoubleDQN.load(tmp_path / "model", env)
    loaded.load_replay_buffer(tmp_path / "buffer")
    loaded.train(1, 8)
    assert loaded.learn(20).q_net(th.zeros(1, 3)).shape == (1, n_outputs)


@parametrize_action_space
@pytest.mark.parametrize("env_class", [RandomEnv, MaskedEnv])
def test_numba_backend_matches_eager(space, env_class):
    settings = dict(policy_kwargs=STABLE_ADAM_KWARGS, learning_starts=1000, advantage_learning=0.3)
    fast, eager = (
        make_small_model(env_class(VECTOR, space), accelerate=accelerate, **settings).learn(100)
        for accelerate in (True, False)
    )
    train_and_compare(fast, eager)
    assert fast._learners.get_learner(fast.policy).name == "Numba"


@parametrize_action_space
def test_action_paths_agree_after_save_and_load(space, tmp_path):
    env = RandomEnv(VECTOR, space)
    model = make_small_model(env).learn(100)
    assert model.replay_buffer.actions[:100, 0].tolist() == np.reshape(env.actions, (100, -1)).tolist()
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = DuelingDoubleDQN.load(tmp_path / "model", env)
    observations = model.replay_buffer.observations[:20, 0]
    actions = model.predict(observations, deterministic=True)[0]
    encoding = ActionEncoding(space)
    assert all(map(space.contains, actions)) and space.contains(model.predict(observations[0])[0])
    assert loaded.predict(observations, deterministic=True)[0].tolist() == actions.tolist()
    assert model.policy.predict(observations, deterministic=True)[0].tolist() == actions.tolist()
    q_values = model.q_values(observations)
    best = np.stack([part.argmax(1) for part in np.split(q_values, encoding.part_offsets[1:], 1)], 1) + encoding.part_starts
    assert best.tolist() == actions.reshape(20, -1).tolist()
    np.testing.assert_allclose(sum(model.value_and_advantages(observations)), q_values, atol=1e-5)
    assert_same_weights(model, loaded)
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert loaded.learn(20).replay_buffer.size() == 120


@pytest.mark.parametrize("space", [FLAT, BRANCHED])
def test_masks_apply_in_vector_env_and_inspection(space):
    model = make_small_model(SyncVectorEnv([lambda: MaskedEnv(VECTOR, space)] * 3), exploration_max_hold=5).learn(240)
    (episode,) = GreedyEvaluator(model, MaskedEnv(VECTOR, space)).run_episodes(1, 5, seed=0, keep_observations=True)
    assert np.shape(episode.actions)[1] == len(space.nvec) and np.isnan(episode.advantages).any()
    assert saliency_maps(model, episode.observations[0], space.start)[1].shape == VECTOR.shape
    labels = plot_episode(model, MaskedEnv(VECTOR, space)).axes[1].get_yticklabels()
    assert labels[0].get_text() == f"part 0: {space.start[0]}"


def test_predict_rejects_part_without_legal_choice():
    with pytest.raises(ValueError, match="no action in part 1"):
        make_small_model(RandomEnv(VECTOR, FLAT)).predict(VECTOR.sample(), action_masks=[1, 1, 0, 0, 0])


@pytest.mark.parametrize("space", [FLAT, BRANCHED])
def test_onnx_matches_masked_predict(space):
    onnxruntime = pytest.importorskip("onnxruntime")
    env = MaskedEnv(VECTOR, space)
    file = io.BytesIO()
    model = make_small_model(env).learn(40)
    export_onnx(model, file)
    observations = model.replay_buffer.observations[:9, 0]
    masks = model.replay_buffer.columns["masks"][:9, 0]
    actions, q_values = onnxruntime.InferenceSession(file.getvalue()).run(
        None, dict(observation=observations, action_masks=masks)
    )
    assert actions.tolist() == model.predict(observations, deterministic=True, action_masks=masks)[0].tolist()
    np.testing.assert_allclose(q_values, model.q_values(observations), atol=1e-4)


def test_learn_with_sb3_replay_buffer():
    model = make_small_model(RandomEnv(VECTOR, BRANCHED), replay_buffer_class=ReplayBuffer).learn(40)
    assert np.isfinite(model.logger.name_to_value["train/loss"])


def test_epsilon_is_fraction_of_steps_with_random_part():
    model = make_small_model(RandomEnv(VECTOR, spaces.MultiDiscrete([500] * 4)))
    model.exploration_rate = 0.3
    observations = np.zeros((4000, 3), np.float32)
    is_random = model.predict(observations)[0] != model.predict(observations, deterministic=True)[0]
    assert is_random.any(1).mean() == pytest.approx(0.3, abs=0.03)


def test_flat_head_learns_xor():
    env = Puzzle(spaces.MultiBinary(2), lambda sign, action: sign * (action[0] ^ action[1]))
    model = DuelingDoubleDQN("MlpPolicy", env, seed=0).learn(2000)
    assert [sum(action) % 2 for action in model.predict(np.float32([[-1], [1]]), deterministic=True)[0]] == [0, 1]


def test_branched_head_learns_best_action_and_value():
    goal = np.array([1, 4, 0, 3, 2])
    env = Puzzle(spaces.MultiDiscrete([9] * 5, start=[-4] * 5), lambda sign, action: 10 - abs(action - sign * goal).sum())
    model = DuelingDoubleDQN("MlpPolicy", env, seed=0).learn(6000)
    for sign in (-1, 1):
        assert model.predict(np.float32([sign]), deterministic=True)[0].tolist() == (sign * goal).tolist()
        assert model.q_values(np.float32([sign])).max() == pytest.approx(10, abs=0.5)


def test_flat_output_masks_allow_only_legal_combinations():
    mask = np.array([[False, True, True, False, True]])
    expected = [mask[0, first] and mask[0, 2 + second] for first, second in product(range(2), range(3))]
    assert ActionEncoding(FLAT).to_output_masks(mask).tolist() == [expected]
