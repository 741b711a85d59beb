"""With default settings, the model learns the optimal policy for any pattern of ``learn()`` calls."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import Counter, Puzzle, Quiz, RandomEnv, add_step, flatten_state, make_scalar_buffer, make_small_model
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy

import sb3_dueling.envs.minatar
from benchmarks.suite import streams, tabular
from sb3_dueling import DuelingDoubleDQN, schedules


def make_default_model(env=None, seed=0, **settings):
    return DuelingDoubleDQN("MlpPolicy", RandomEnv() if env is None else env, seed=seed, device="cpu", **settings)


def stop_after(n_steps):
    return lambda variables, _: variables["self"].num_timesteps < n_steps


def predict_greedy_actions(model, observations):
    return model.predict(np.array(observations), deterministic=True)[0].tolist()


def get_learning_rate(model):
    return model.policy.optimizer.param_groups[0]["lr"]


# Optimal policies


class RareOutcome(gym.Env):
    """Action 0 has reward 0. Action 1 has reward 1, and -100 every twentieth time. ``sign=-1`` negates the rewards."""

    observation_space = spaces.Discrete(1)
    action_space = spaces.Discrete(2)

    def __init__(self, sign):
        self.sign = sign
        self.bet_count = 0

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.bet_count += action
        return 0, self.sign * action * (1.0 if self.bet_count % 20 else -100.0), True, False, {}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("sign", [1, -1])
def test_rare_outcome_is_weighted_by_probability(sign, seed):
    model = make_default_model(RareOutcome(sign), seed).learn(10_000)
    assert model.prioritized_replay
    assert model.q_values(0) == pytest.approx([0, -4.05 * sign], rel=0.15, abs=0.2)


@pytest.mark.parametrize("seed", range(3))
def test_exploration_does_not_bias_q_values(seed):
    model = make_default_model(tabular.ThreeChoices(), seed).learn(4000)
    assert tuple(predict_greedy_actions(model, range(3))) == tabular.ThreeChoices.CORRECT_ACTIONS
    model = make_default_model(tabular.Ladder(), seed).learn(4000)
    assert predict_greedy_actions(model, range(4)) == [0, 1, 0, 1]
    assert model.q_values(0) == pytest.approx([0.99**3, 0, 0.5], abs=0.05)


class ContinuingRows(streams.Rows):
    """The reward is 1 for a correct answer and 0 otherwise, so the values are 100 times the action gaps."""

    LENGTH = 10**9

    def step(self, action):
        observation, reward, *other_outputs = super().step(action)
        return observation, max(reward, 0), *other_outputs


def test_independent_rows_are_classified_correctly():
    model = make_default_model(ContinuingRows()).learn(15_000)
    rows = np.random.default_rng(0).standard_normal((2000, 8))
    assert np.mean(predict_greedy_actions(model, rows) == (rows @ streams.Rows.WEIGHTS > 0)) > 0.95


def test_learns_long_chain_where_wrong_actions_terminate():
    assert tuple(predict_greedy_actions(make_default_model(tabular.Bridge()).learn(20_000), range(50))) == tabular.Bridge.SAFE


class DeepSea(gym.Env):
    """Only moving right at every depth reaches the reward, at a small cost per move. Action mappings vary by cell."""

    SIZE = 12
    RIGHT = np.random.default_rng(0).integers(2, size=(SIZE, SIZE))
    observation_space = spaces.Box(0, 1, (SIZE * SIZE,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.depth = self.column = 0
        return self.observe(), {}

    def observe(self):
        return (np.arange(self.SIZE**2) == self.depth * self.SIZE + self.column).astype(np.float32)

    def step(self, action):
        right = action == self.RIGHT[self.depth, self.column]
        self.depth = self.depth + 1
        self.column = max(self.column + (1 if right else -1), 0)
        return self.observe(), (self.column == self.SIZE) - 0.001 * right, self.depth == self.SIZE, False, {}


def test_exploration_finds_deep_sea_reward():
    model = make_default_model(DeepSea()).learn(15_000)  # 1,250 episodes; a random policy needs 4,096
    assert evaluate_policy(model, make_vec_env(DeepSea), 1)[0] == pytest.approx(0.988)


# Schedules


def learn_in_one_call(model):
    model.learn(3000)


def learn_in_short_calls(model):
    for _ in range(375):
        model.learn(8)


def learn_in_short_calls_without_reset(model):
    for _ in range(375):
        model.learn(8, reset_num_timesteps=False)


def learn_with_early_stop(model):
    model.learn(10**10, stop_after(3000))


def train_after_collection(model):
    model.gradient_steps = 0
    model.learn(3000).train(750, 64)


@pytest.mark.parametrize(
    "train",
    [
        learn_in_one_call,
        learn_in_short_calls,
        learn_in_short_calls_without_reset,
        learn_with_early_stop,
        train_after_collection,
    ],
)
def test_every_call_pattern_learns(train):
    train(model := make_default_model(env := Quiz()))
    assert env.accuracy(model) > 0.94


def test_schedules_match_closed_form_values():
    model = make_default_model(gradient_steps=1, policy_kwargs=dict(net_arch=[]))
    initial_rate = 2e-3
    # The decay factor is 0.5 at 3 * DECAY_TIMESTEPS.
    model._scheduler.lifetime_timesteps = 3 * schedules.DECAY_TIMESTEPS - 4000
    model.learn(16_000, stop_after(4000))
    assert model.exploration_rate == pytest.approx(0.01 + 0.99 * (0.75 / 2) ** 2)
    assert get_learning_rate(model) == pytest.approx(initial_rate * 0.75 / 2, rel=1e-3)
    model.train(1)
    assert get_learning_rate(model) == pytest.approx(initial_rate * 0.75 / 2)
    model.learn(800)
    assert model.exploration_rate == 0.01 and 0 < get_learning_rate(model) < initial_rate / 100


def test_exploration_fraction_applies_to_each_call():
    model = make_default_model(exploration_fraction=0.5, exploration_final_eps=0.2).learn(200)
    assert model.learn(400, stop_after(100)).exploration_rate == pytest.approx(0.6)


def test_short_fine_tuning_preserves_score(tmp_path):
    def evaluate_model(model):
        return evaluate_policy(model, make_vec_env("CartPole-v1", 5, seed=1), 5)[0]

    model = make_default_model("CartPole-v1").learn(30_000)
    assert evaluate_model(model) > 450
    model.save(tmp_path / "model")
    for n_steps in (100, 300, 1000):
        assert evaluate_model(DuelingDoubleDQN.load(tmp_path / "model", gym.make("CartPole-v1"), "cpu").learn(n_steps)) > 450


def test_default_warm_up_happens_once():
    model = make_default_model().learn(96)
    assert model._n_updates == 0 and model.learn(8)._n_updates > 0


def test_default_warm_up_waits_for_first_her_episode():
    env = BitFlippingEnv(20, max_steps=150)
    model = DuelingDoubleDQN("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, buffer_size=1000, seed=0)
    assert model.learn(160)._n_updates == 4


@pytest.mark.parametrize("accelerate", [True, False])
def test_illegal_action_does_not_cut_traces(accelerate):
    env = RandomEnv()
    env.action_masks = lambda: np.array([True, False, False])
    model = make_small_model(env, learning_rate=1e-9, accelerate=accelerate)
    model.q_net.head.advantage[-1].bias.data[1] = 1000
    columns = model.learn(200).replay_buffer.columns
    assert model.cut_traces and not columns["off_policy"].any()


def test_buffer_grows_with_lifetime_timesteps_and_keeps_transitions():
    class NeverTerminates(RandomEnv):
        def step(self, action):
            observation, reward, _, truncated, info = super().step(action)
            return observation, reward, False, truncated, info

    env = NeverTerminates()
    model = make_default_model(env, buffer_size=50, max_buffer_size=1000).learn(48)
    assert model.buffer_size == model.replay_buffer.buffer_size == 50
    buffer = model.learn(800).replay_buffer
    assert buffer.buffer_size == 200
    assert np.roll(buffer.actions[: buffer.size()].ravel(), -buffer.pos).tolist() == env.actions[-buffer.size() :]
    assert make_default_model(buffer_size=77).learn(800).replay_buffer.buffer_size == 77


@pytest.mark.parametrize(
    ("n_terminations", "max_size", "expected_size"),
    [(0, 8000, 2000), (3, 8000, 8000), (25, 8000, 8000), (45, 8000, 8000), (3, 3000, 3000), (999, 8000, 2000)],
)
def test_buffer_grows_to_keep_its_last_terminations(n_terminations, max_size, expected_size):
    class TerminatesInFirstEpisodes(Counter):
        def step(self, action):
            self.time_limit = self.episode > n_terminations
            return super().step(action)

    model = make_small_model(TerminatesInFirstEpisodes(), buffer_size=2000, max_buffer_size=max_size, train_freq=100)
    buffer = model.learn(5000).replay_buffer
    assert buffer.max_capacity == expected_size
    if expected_size > 5000:
        assert (buffer.dones - buffer.timeouts).sum() >= min(n_terminations, 10)


def test_prefilled_or_assigned_buffer_is_not_reconfigured():
    model = make_small_model(buffer_size=None)
    model.replay_buffer.add(*[[[0, 0, 0]]] * 2, np.zeros(1), np.zeros(1), np.zeros(1), [{}])
    assert model.learn(40).replay_buffer.buffer_size == 1_000_000
    model = make_small_model(RandomEnv(make_scalar_buffer().observation_space, gym.spaces.Discrete(2)), buffer_size=None)
    model.replay_buffer = buffer = make_scalar_buffer(size=50, alpha=0.9, n_steps=2)
    add_step(model.learn(40).replay_buffer, 0)
    assert (buffer.buffer_size, buffer.alpha, buffer.n_steps) == (50, 0.9, 2)


# Assignments


def assign_learning_rate(model):
    model.learning_rate = 1e-5


def assign_lr_schedule(model):
    model.lr_schedule = lambda _: 1e-5


def set_optimizer_lr(model):
    model.policy.optimizer.param_groups[0]["lr"] = 1e-5


def replace_optimizer(model):
    model.policy.optimizer = th.optim.Adam(model.q_net.parameters(), lr=1e-5)


def set_parameters(model):
    parameters = model.get_parameters()
    parameters["policy.optimizer"]["param_groups"][0]["lr"] = 1e-5
    model.set_parameters(parameters)


@pytest.mark.parametrize(
    "change_learning_rate", [assign_learning_rate, assign_lr_schedule, set_optimizer_lr, replace_optimizer, set_parameters]
)
def test_new_learning_rate_applies_in_callback_and_after_load(change_learning_rate, tmp_path):
    def callback(variables, _):
        if variables["self"].num_timesteps == 150:
            change_learning_rate(variables["self"])
        return True

    assert get_learning_rate(make_default_model().learn(200, callback)) == 1e-5
    make_default_model().learn(200).save(tmp_path / "model")
    change_learning_rate(model := DuelingDoubleDQN.load(tmp_path / "model", RandomEnv(), "cpu"))
    assert get_learning_rate(model.learn(200)) == 1e-5


def test_set_parameters_does_not_change_learning_rate():
    model = make_default_model(learning_rate=1e-4)
    model.set_parameters(make_default_model().learn(200).get_parameters())
    assert get_learning_rate(model.learn(200)) == 1e-4
    with pytest.warns(UserWarning, match="learning rate in the parameters is not applied"):
        make_default_model().set_parameters(model.get_parameters())


def test_other_assignments_apply():
    model = make_default_model()
    env = RandomEnv()
    model.learning_starts = 5
    model.target_update_interval = 50
    assert model.learn(16)._n_updates and model.tau == 1
    model = make_small_model(env)
    reference = make_small_model(seed=5)
    reference.policy.load_state_dict(model.policy.state_dict())
    model.seed = 5
    assert flatten_state(model.learn(40).policy).equal(flatten_state(reference.learn(40).policy))
    model.buffer_size = 10
    assert model.replay_buffer.actions.ravel().tolist() == env.actions[-10:]


@pytest.mark.parametrize(("name", "value"), [("policy_kwargs", dict(net_arch=[3])), ("optimize_memory_usage", True)])
def test_ineffective_assignment_warns(name, value):
    with pytest.warns(UserWarning, match=f"Assigning `{name}` does not change"):
        setattr(make_default_model(), name, value)


def test_assigning_exploration_rate_warns():
    with pytest.warns(UserWarning, match="`exploration_rate` was assigned"):
        make_default_model().learn(8, lambda variables, _: not setattr(variables["self"], "exploration_rate", 0.3))


def test_verbose_prints_resolved_settings_once(capsys):
    make_default_model(verbose=1, gamma=0.9).learn(8).learn(8)
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Settings: ")]
    assert all(setting in line for setting in ("gamma=0.9,", "buffer_size=30000,", "loss='mse'", "net_arch=[128, 128]"))


@pytest.mark.parametrize("game", sb3_dueling.envs.minatar.GAMES)
def test_minatar_trains_on_numba_backend(game):
    env = gym.make(f"MinAtar/{game}-v1")
    model = DuelingDoubleDQN("GridPolicy", env, device="cpu").learn(120)
    assert env.spec.max_episode_steps and model._n_updates and model._learners.learner.name == "Numba"


def test_noise_decay_reduces_overfitting_to_noisy_rewards():
    class NoisyPuzzle(Puzzle):
        observation_space = spaces.Box(-9, 9, (30,))

        def reset(self, **kwargs):
            return np.float32([*super().reset(**kwargs)[0], *self.np_random.normal(size=29)]), {}

        def step(self, action):
            return np.zeros(30, np.float32), self.sign * action + 3 * self.np_random.normal(), True, False, {}

    def measure_accuracy(**policy_kwargs):
        model = DuelingDoubleDQN("MlpPolicy", NoisyPuzzle(spaces.Discrete(2), None), policy_kwargs=policy_kwargs, seed=0)
        rows = np.array([model.env.reset()[0] for _ in range(500)])
        return np.mean(model.learn(8000).predict(rows, deterministic=True)[0] == (rows[:, 0] > 0))

    assert measure_accuracy() > measure_accuracy(noise_decay=0) + 0.05
