"""Self-play and ``OpponentEnv``, against the minimax values of a small game."""

from functools import cache, partial
from operator import itemgetter
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_dueling import DuelingDoubleDQN, ResumableCheckpointCallback, resume
from sb3_dueling.evaluation import Episode, GreedyEvaluator, compare_with_returns
from sb3_dueling.networks import GridCNN
from sb3_dueling.networks.architecture import get_self_play_architecture
from sb3_dueling.policies import CnnPolicy
from sb3_dueling.self_play import OpponentEnv, SelfPlayEnv, wrap_aec_env

pettingzoo = pytest.importorskip("pettingzoo")

MAX_STONES = 7
GAMMA = 0.9
PLAYERS = ["first", "second"]
POLICIES = dict(observation="MultiInputPolicy", info="MlpPolicy")  # by the source of the masks
ONE_HOT = np.eye(MAX_STONES + 1, dtype=np.float32)


def get_mask(stones):
    return (np.arange(3) < stones).astype(np.int8)


def apply_move(stones, action):
    """Return the remaining stones, the mover's reward, and whether the turn passes."""
    remaining = stones - action - 1
    return remaining, (-1.0 if remaining == 0 else 0.0) + (0.0, -0.5, 0.25)[action], action != 1


@cache
def compute_minimax_q(stones, action, player=0):
    """Return the discounted return of player 0, who maximizes it, while player 1 minimizes it."""
    remaining, reward, passes_turn = apply_move(stones, action)
    next_player = 1 - player if passes_turn else player
    values = [compute_minimax_q(remaining, reply, next_player) for reply in range(min(remaining, 3))]
    return (-reward if player else reward) + GAMMA * (min if next_player else max)(values, default=0.0)


def list_minimax_q(stones):
    return [compute_minimax_q(stones, action) for action in range(min(stones, 3))]


def read_stones(observation):
    return np.argmax(observation["observation"] if isinstance(observation, dict) else observation, -1)


def select_best_action(observation):
    return int(np.argmax(list_minimax_q(int(read_stones(observation)))))


class Nim(pettingzoo.AECEnv):
    """
    A move takes 1 to 3 stones, and taking the last one costs 1. Taking two costs 0.5 and gives another move; three earn 0.25.
    The game has its own random generator, and it raises on an illegal move.
    """

    metadata: ClassVar = {"name": "nim"}
    possible_agents = PLAYERS

    def __init__(self, mask_source="observation", max_moves=100, initial_stones=None, render_mode=None):
        self.mask_source = mask_source
        self.max_moves = max_moves
        self.initial_stones = initial_stones
        self.render_mode = render_mode

    def observation_space(self, agent):
        stones = spaces.Box(0, 1, (MAX_STONES + 1,))
        if self.mask_source == "info":
            return stones
        return spaces.Dict(observation=stones, action_mask=spaces.Box(0, 1, (3,), np.int8))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.stones = self.initial_stones or int(np.random.default_rng(seed).integers(1, MAX_STONES + 1))
        self.move_count = 0
        self.agents = list(PLAYERS)
        self.agent_selection = PLAYERS[0]
        self.rewards = dict.fromkeys(PLAYERS, 0.0)
        self._update_state()

    def _update_state(self):
        self.terminations = dict.fromkeys(PLAYERS, self.stones == 0)
        self.truncations = dict.fromkeys(PLAYERS, self.move_count == self.max_moves)
        self.infos = {
            player: dict(action_mask=get_mask(self.stones)) if self.mask_source == "info" else {} for player in PLAYERS
        }

    def observe(self, agent):
        if self.mask_source == "info":
            return ONE_HOT[self.stones].copy()
        mask = get_mask(self.stones if agent == self.agent_selection else 0)
        return dict(observation=ONE_HOT[self.stones].copy(), action_mask=mask)

    def step(self, action):
        assert 0 <= action < min(self.stones, 3)
        mover = self.agent_selection
        other = PLAYERS[mover == PLAYERS[0]]
        self.stones, reward, passes_turn = apply_move(self.stones, int(action))
        self.rewards = {mover: reward, other: -reward}
        self.agent_selection = other if passes_turn else mover
        self.move_count += 1
        self._update_state()
        self._deads_step_first()


def make_nim_env(**kwargs):
    return SelfPlayEnv(Nim(**kwargs))


def make_tic_tac_toe(**kwargs):
    pytest.importorskip("pygame")
    return pettingzoo.make("aec", "classic/tictactoe-v3", **kwargs)


def make_model(env, policy="MultiInputPolicy", **settings):
    defaults = dict(gamma=GAMMA, learning_rate=5e-3, learning_starts=16, train_freq=4, exploration_final_eps=0.2, seed=0)
    return DuelingDoubleDQN(policy, env, policy_kwargs=dict(net_arch=[32], gap_gain=1), **defaults | settings)


def assert_minimax_q(model, mask_source="observation"):
    for stones in range(1, MAX_STONES + 1):
        game = Nim(mask_source, initial_stones=stones)
        game.reset()
        expected = list_minimax_q(stones)
        np.testing.assert_allclose(model.q_values(game.observe("first"))[: len(expected)], expected, atol=0.06)


def assert_signed_discounts(batch):
    np.testing.assert_allclose(batch.discounts, np.where(batch.actions == 1, GAMMA, -GAMMA), rtol=1e-6)


def read_transitions(model):
    return model.replay_buffer._get_samples(np.arange(model.replay_buffer.n_stored))


def read_batch_stones(observations):
    return read_stones(observations["observation"].numpy())


class OptimalMoves(gym.Wrapper):
    """Replaces each action by the best one."""

    def step(self, action):
        return super().step(select_best_action(ONE_HOT[self.unwrapped.aec_env.stones]))


class StopTraining(BaseCallback):
    def _on_step(self):
        return self.num_timesteps < 1000


@pytest.mark.parametrize(
    ("n_envs", "game_kwargs", "settings"),
    [
        (1, {}, dict(n_steps=1, prioritized_replay=False)),
        (1, {}, dict(n_steps=3)),
        (1, dict(max_moves=1), dict(n_steps=3)),
        (1, dict(max_moves=2, mask_source="info"), dict(n_steps=3)),
        (3, {}, dict(n_steps=3)),
    ],
)
def test_q_values_converge_to_minimax(n_envs, game_kwargs, settings):
    env = Nim(**game_kwargs) if n_envs == 1 else make_vec_env(make_nim_env, n_envs, env_kwargs=game_kwargs)
    mask_source = game_kwargs.get("mask_source", "observation")
    assert_minimax_q(make_model(env, POLICIES[mask_source], **settings).learn(3000), mask_source)


@pytest.mark.parametrize("n_steps", [1, 2, 3, 5])
@pytest.mark.parametrize("max_moves", [2, 100])
def test_n_step_targets_of_optimal_play_equal_minimax(n_steps, max_moves):
    env = make_vec_env(make_nim_env, 2, wrapper_class=OptimalMoves, env_kwargs=dict(max_moves=max_moves))
    model = make_model(env, n_steps=n_steps, cut_traces=False, learning_starts=1000).learn(100)
    batch = read_transitions(model)
    values = np.array([max(list_minimax_q(stones), default=0.0) for stones in range(MAX_STONES + 1)])
    discounts = (batch.discounts * (1 - batch.dones)).numpy().ravel()
    targets = batch.rewards.numpy().ravel() + discounts * values[read_batch_stones(batch.next_observations)]
    np.testing.assert_allclose(targets, values[read_batch_stones(batch.observations)], atol=1e-6)
    assert discounts.any() or (n_steps > 2 and max_moves > 2)


@pytest.mark.parametrize("accelerate", [True, False])
def test_priorities_are_negamax_td_errors(accelerate, monkeypatch):
    settings = dict(learning_rate=0.0, n_steps=1, td_target="target", scale_rewards=False, accelerate=accelerate)
    model = make_model(Nim(), **settings).learn(60)
    updates = []
    monkeypatch.setattr(type(model.replay_buffer.sampler), "update", lambda _, *args: updates.append(map(np.copy, args)))
    model.train(1, 32)
    indices, td_errors, _ = updates[0]
    batch = model.replay_buffer._get_samples(indices)
    q_values = model.q_net(batch.observations).detach().numpy()
    next_q_values = model.q_net_target(batch.next_observations).detach().numpy()
    for row, stones in enumerate(read_batch_stones(batch.observations)):
        action = batch.actions[row].item()
        remaining, reward, passes_turn = apply_move(stones, action)
        target = reward + (-GAMMA if passes_turn else GAMMA) * max(next_q_values[row, :remaining], default=0.0)
        assert abs(td_errors[row]) == pytest.approx(abs(target - q_values[row, action]), abs=1e-5)


def test_resumed_run_converges_to_minimax(tmp_path):
    make_model(Nim()).learn(3000, [ResumableCheckpointCallback(500, tmp_path), StopTraining()])
    model = resume(tmp_path, Nim())
    assert model.num_timesteps == 3000
    assert_minimax_q(model)
    model.n_steps = 1
    batch = read_transitions(model)
    assert_signed_discounts(batch)
    stones = read_batch_stones(batch.observations)
    assert stones[1000:1030].tolist() != stones[:30].tolist()


def test_loaded_model_accepts_a_game(tmp_path):
    make_model(Nim()).learn(20).save(tmp_path / "model")
    model = DuelingDoubleDQN.load(tmp_path / "model", Nim()).learn(20)
    model.set_env(Nim())
    assert read_transitions(model.learn(20)).discounts.min() < 0


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_subprocess_envs_store_the_same_transitions():
    envs = [
        make_vec_env(make_nim_env, 2, vec_env_cls=vec_env_class, env_kwargs=dict(max_moves=2))
        for vec_env_class in (None, partial(SubprocVecEnv, start_method="fork"))
    ]
    expected, actual = (read_transitions(make_model(env, learning_starts=1000).learn(60)) for env in envs)
    envs[1].close()
    for name in ("rewards", "discounts", "dones", "next_masks"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))


@pytest.mark.parametrize("autoreset_mode", ["NextStep", "SameStep"])
def test_gymnasium_vector_env_stores_signed_discounts(autoreset_mode):
    env = gym.vector.SyncVectorEnv([make_nim_env] * 2, autoreset_mode=autoreset_mode)
    assert_signed_discounts(make_model(env, n_steps=1).learn(60).replay_buffer.sample(200))


def test_np_random_determines_the_games():
    def list_initial_stones(env):
        return [read_stones(env.reset()[0]) for _ in range(20)]

    first = make_nim_env()
    first.reset(seed=1)
    second = make_nim_env()
    second.np_random.bit_generator.state = first.np_random.bit_generator.state
    stones = list_initial_stones(first)
    assert stones == list_initial_stones(second) and len(set(stones)) > 3


@pytest.mark.parametrize("env_class", [SelfPlayEnv, OpponentEnv])
def test_env_follows_gymnasium_api(env_class):
    env = env_class(make_tic_tac_toe())
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)
    check_env(env, skip_render_check=True)


def test_illegal_move_gets_the_games_penalty():
    env = SelfPlayEnv(make_tic_tac_toe())
    env.reset()
    env.step(4)
    assert env.step(4)[1:4] == (-1, True, False)
    env.reset()
    assert [env.step(action)[1] for action in (0, 3, 1, 4, 2)] == [0, 0, 0, 0, 1]


def test_reward_wrapper_is_not_bypassed():
    class DoubleRewards(pettingzoo.utils.BaseWrapper):
        @property
        def rewards(self):
            return {player: 2 * reward for player, reward in self.env.rewards.items()}

    env = SelfPlayEnv(pettingzoo.utils.OrderEnforcingWrapper(DoubleRewards(Nim(initial_stones=1))))
    env.reset()
    assert env.step(0)[1] == -2


def test_wrap_aec_env_keeps_gymnasium_envs():
    class Adapter(pettingzoo.utils.BaseWrapper, gym.Env):
        pass

    for env in (Adapter(Nim()), gym.make("CartPole-v1"), "CartPole-v1"):
        assert wrap_aec_env(env) is env


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        (dict(possible_agents=[*PLAYERS, "third"]), "'third'.* exactly two players"),
        (dict(possible_agents=PLAYERS[:1]), "exactly two players"),
        (dict(metadata=dict(is_parallelizable=True)), "act simultaneously"),
        (dict(action_space=lambda player: spaces.Discrete(len(player))), r"action_space .* Discrete\(5\) for 'first'"),
        (dict(observation_space=lambda player: spaces.Discrete(len(player))), "observation_space .* must be equal"),
    ],
)
def test_constructor_rejects_unsupported_game(attributes, message):
    game = Nim()
    vars(game).update(attributes)
    with pytest.raises(ValueError, match=message):
        DuelingDoubleDQN("MultiInputPolicy", game)


def test_constructor_rejects_parallel_env():
    with pytest.raises(ValueError, match="is a ParallelEnv"):
        DuelingDoubleDQN("MlpPolicy", pettingzoo.ParallelEnv())


def test_learn_rejects_rewards_that_do_not_sum_to_zero():
    class CooperativeNim(Nim):
        def step(self, action):
            super().step(action)
            self.rewards = dict.fromkeys(PLAYERS, 1.0)

    with pytest.raises(ValueError, match=r"'second': 1\.0.* do not sum to zero"):
        make_model(CooperativeNim()).learn(10)


def test_learn_rejects_history_length():
    with pytest.raises(ValueError, match=r"history_length=2.* in self-play"):
        make_model(Nim(), history_length=2).learn(10)


def play_game(env, select_action=select_best_action, seed=None):
    """Return the agent's return and the last info."""
    observation, info = env.reset(seed=seed)
    total_reward = 0.0
    while "is_success" not in info:
        observation, reward, _, _, info = env.step(select_action(observation))
        total_reward += reward
    return total_reward, info


def test_opponent_env_sums_rewards_for_the_agents_seat():
    """The first player takes two stones and then three, the second takes one, and the first takes the last."""
    moves = {7: 1, 5: 2, 2: 0, 1: 0}

    def select_action(observation):
        return moves[read_stones(observation)]

    env = OpponentEnv(Nim(initial_stones=7), select_action)
    results = [play_game(env, select_action) for _ in range(4)]
    assert results == [(-1.25, dict(seat=0, is_success=False)), (1.25, dict(seat=1, is_success=True))] * 2


def test_opponent_env_seats_depend_on_seed_or_argument():
    assert [OpponentEnv(Nim()).reset(seed=seed)[1]["seat"] for seed in range(4)] == [0, 1, 0, 1]
    env = OpponentEnv(Nim(), seat=1)
    assert {play_game(env)[1]["seat"] for _ in range(20)} == {1}


def test_random_moves_are_legal_and_seeded():
    def list_returns(env):
        return [play_game(env, seed=seed)[0] for seed in range(0, 60, 2)]

    for kwargs in (dict(opponent="random"), dict(opponent=select_best_action, n_opening_moves=1)):
        env = OpponentEnv(Nim("info", initial_stones=7), **kwargs)
        returns = list_returns(env)
        assert returns == list_returns(env) and len(set(returns)) > 1


def test_opponent_env_applies_masks_to_multi_discrete_actions():
    class MultiDiscreteNim(Nim):
        def action_space(self, agent):
            return spaces.MultiDiscrete([2, 3], start=[5, 1])

        def observe(self, agent):
            self.infos[agent]["action_mask"] = np.array([0, 1], np.int8), get_mask(self.stones)
            return super().observe(agent)

        def step(self, action):
            assert action[0] == 6
            super().step(action[1] - 1)

    env = OpponentEnv(MultiDiscreteNim("info"), seat=0)
    for seed in range(10):
        play_game(env, lambda _: np.array([6, 1]), seed)
    with pytest.raises(ValueError, match="illegal action"):
        OpponentEnv(MultiDiscreteNim("info"), lambda _: np.array([5, 1]), seat=1).reset()


def test_opponent_env_reports_truncation():
    env = OpponentEnv(Nim(max_moves=2, initial_stones=7), lambda _: 0, seat=0)
    env.reset()
    observation, _, terminated, truncated, info = env.step(0)
    assert (read_stones(observation), terminated, truncated) == (5, False, True)
    assert observation["action_mask"].all() and "turn_passed" not in info


@pytest.mark.parametrize("mask_source", ["observation", "info"])
def test_model_opponent_plays_legal_moves(mask_source):
    model = make_model(Nim(mask_source), POLICIES[mask_source])
    for opponent in (model, model.policy):
        env = OpponentEnv(Nim(mask_source), opponent, seat=0)
        for seed in range(30):
            play_game(env, seed=seed)


def test_opponent_may_have_a_history():
    env = OpponentEnv(Nim(initial_stones=7), make_model(OpponentEnv(Nim()), history_length=3), seat=0)
    assert play_game(env, lambda _: 0) == play_game(env, lambda _: 0)


def test_opponent_may_be_a_stock_model():
    opponent = DQN("MultiInputPolicy", OpponentEnv(Nim()), buffer_size=1, seed=0)
    env = OpponentEnv(Nim(initial_stones=7, max_moves=2), opponent, seat=0)  # every action is legal in its only move
    play_game(env, lambda _: 0)
    assert env.aec_env.move_count == 2


def test_evaluation_matches_optimal_play():
    def make_eval_env():
        return Monitor(OpponentEnv(Nim(initial_stones=7), select_best_action))

    callback = EvalCallback(make_eval_env(), n_eval_episodes=2, eval_freq=3000, verbose=0)
    model = make_model(Nim()).learn(3000, callback)
    returns, _ = evaluate_policy(model, make_eval_env(), 2, return_episode_rewards=True)
    env = make_eval_env()
    assert returns == [play_game(env)[0] for _ in range(2)] and returns[0] == -returns[1] != 0
    assert callback.last_mean_reward == 0 and sorted(callback._is_success_buffer) == [False, True]


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        (dict(aec_env="tictactoe"), "aec_env='tictactoe'"),
        (dict(opponent="minimax"), "opponent='minimax'"),
        (dict(seat=2), "seat=2"),
        (dict(n_opening_moves=-1), "n_opening_moves=-1"),
        (dict(opponent=lambda _: 2, seat=1), "illegal action 2"),
        (dict(opponent=lambda _: None, seat=1), "illegal action None"),
        (dict(seat=1), "ended before the first move of 'second'"),
    ],
)
def test_opponent_env_rejects_invalid_argument(kwargs, message):
    with pytest.raises(ValueError, match=message):
        OpponentEnv(**dict(aec_env=Nim(initial_stones=1)) | kwargs).reset()


@pytest.mark.parametrize("make_env", [Nim, lambda: make_vec_env(make_nim_env, 2)])
def test_games_have_their_own_defaults(make_env, tmp_path):
    DuelingDoubleDQN("MultiInputPolicy", make_env()).save(tmp_path / "model")
    model = DuelingDoubleDQN.load(tmp_path / "model")
    assert (model.gamma, model.exploration_final_eps, model.q_net.gap_gain) == (0.95, 0.4, 1)
    assert (model.learning_rate, model.batch_size, model.exploration_per_episode) == (6e-3, 128, False)
    assert (model.train_freq.frequency, model.gradient_steps) == (32, model.n_envs)
    assert not model.get_config().find_non_default_settings()
    assert DuelingDoubleDQN("MultiInputPolicy", OpponentEnv(Nim(), "random")).gamma == 0.99


@pytest.mark.parametrize("policy", ["MultiInputPolicy", "CnnPolicy"])
def test_only_self_play_boards_get_line_features(policy, tmp_path):
    def make_env(env_class):
        pytest.importorskip("pygame")
        env = env_class(pettingzoo.make("aec", "classic/connect_four-v3"))
        if policy == "MultiInputPolicy":
            return env
        return gym.wrappers.TransformObservation(env, itemgetter("observation"), env.observation_space["observation"])

    def get_grid_cnn(model):
        return next(module for module in model.q_net.modules() if isinstance(module, GridCNN))

    model = DuelingDoubleDQN(policy, make_env(SelfPlayEnv), use_masking=False, seed=0).learn(200)
    model.save(tmp_path / "model")
    loaded = DuelingDoubleDQN.load(tmp_path / "model")
    observation, _ = make_env(SelfPlayEnv).reset()
    np.testing.assert_array_equal(loaded.q_values(observation), model.q_values(observation))
    assert (get_grid_cnn(loaded).line_features, get_grid_cnn(loaded).convolution.kernel_size) == (48, (7, 7))
    assert loaded.policy.net_arch == []
    assert get_grid_cnn(DuelingDoubleDQN(policy, make_env(OpponentEnv))).line_features == 0


@pytest.mark.parametrize(("n_actions", "net_arch", "line_features"), [(6, [], 48), (7, [], 48), (42, [128], 16)])
def test_board_keeps_its_dense_layer_unless_the_actions_can_be_lines(n_actions, net_arch, line_features):
    architecture = get_self_play_architecture(CnnPolicy, gym.spaces.Box(0, 1, (6, 7, 2), np.int8), True, {}, n_actions)
    assert (architecture["net_arch"], architecture["features_extractor_kwargs"]["line_features"]) == (net_arch, line_features)


@pytest.mark.parametrize(
    ("extractor_kwargs", "net_arch"),
    [
        (dict(grid_kwargs=dict(filters=32)), [128]),
        (dict(grid_cnn=False), [128]),
        (dict(grid_kwargs=dict(line_features=8)), []),
    ],
)
def test_board_without_line_features_keeps_its_dense_layer(extractor_kwargs, net_arch):
    pytest.importorskip("pygame")
    game = pettingzoo.make("aec", "classic/connect_four-v3")
    model = DuelingDoubleDQN("MultiInputPolicy", game, policy_kwargs=dict(features_extractor_kwargs=extractor_kwargs))
    assert model.policy.net_arch == net_arch


def test_every_quantile_starts_with_the_path_from_its_column():
    pytest.importorskip("pygame")
    game = pettingzoo.make("aec", "classic/connect_four-v3")
    network = DuelingDoubleDQN("MultiInputPolicy", game, policy_kwargs=dict(n_quantiles=3)).q_net
    weight = network.head.advantage[0].weight.detach().numpy()
    column_weights = weight[:, -7 * 48 :].reshape(3, 7, 7, 48)[:, range(7), range(7)]
    np.testing.assert_array_equal(column_weights, np.broadcast_to(column_weights[0, 0], (3, 7, 48)))


def test_overestimation_negates_returns_when_the_turn_passes():
    episode = Episode(q_values=[-0.5, 1.0], rewards=[0.0, 1.0], turn_pass_steps={0}, terminated=True)
    assert compare_with_returns([episode], 0.5, 2).bias == 0
    (episode,) = GreedyEvaluator(make_model(Nim()), Nim()).run_episodes(1, 20, seed=0)
    assert episode.turn_pass_steps and episode.turn_pass_steps <= set(range(len(episode.rewards)))


def test_checkpoint_with_earlier_default_learning_rate_resumes(tmp_path):
    """``learning_rate=2e-3`` was the default of self-play, and therefore decayed."""

    def train(**settings):
        model = DuelingDoubleDQN("MultiInputPolicy", Nim(), learning_rate=2e-3, accelerate=False, **settings)
        return model.learn(16, ResumableCheckpointCallback(100, tmp_path, resume=True))

    train(learning_rate_decay=True)
    assert train().learning_rate_decay


def record_nim_games(n_games):
    env = make_nim_env(mask_source="info")
    rng = np.random.default_rng(0)
    episodes = []
    for seed in range(n_games):
        observation, info = env.reset(seed=seed)
        episode = dict(observations=[observation], infos=[info], actions=[], rewards=[], terminations=[], truncations=[])
        while info["action_mask"].any():
            action = rng.choice(np.flatnonzero(info["action_mask"]))
            observation, reward, terminated, truncated, info = env.step(action)
            for field, value in zip(episode, (observation, info, action, reward, terminated, truncated), strict=True):
                episode[field].append(value)
        episodes.append(episode)
    return episodes


def test_offline_training_learns_minimax_values():
    model = make_model(Nim("info"), "MlpPolicy", cql_weight=0).add_episodes(record_nim_games(200)).learn_offline(1500)
    for stones in range(1, MAX_STONES + 1):
        assert model.q_values(ONE_HOT[stones])[:stones] == pytest.approx(list_minimax_q(stones), abs=0.1)


def test_offline_dataset_of_a_game_requires_turn_passed():
    episodes = [episode | dict(infos=None) for episode in record_nim_games(2)]
    model = make_model(Nim("info"), "MlpPolicy")
    with pytest.raises(ValueError, match=r"needs `infos\['turn_passed'\]`"):
        model.add_episodes(episodes)
    assert model.replay_buffer.offline_dataset is None
