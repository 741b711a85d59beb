"""Tasks with a hidden state: `history_length` against no history, a tuned PI controller and RecurrentPPO's training time."""

import time
from collections import deque
from itertools import product

import gymnasium as gym
import numpy as np
import rl_zoo3.import_envs  # noqa: F401  # registers the NoVel envs
import torch as th
from gymnasium.wrappers import DiscretizeAction
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks import figures
from benchmarks.harness import print_table
from benchmarks.records import measured
from sb3_dueling import DuelingDoubleDQN

STEPS = 100_000
SEEDS = range(400, 406)
HISTORY_LENGTH = 8
EVALUATION_SEED = 1_000_000
EPISODES = {"CartPoleNoVel-v1": 100, "PendulumNoVel-v1": 500, "Heater": 100}
PUBLISHED_SCORES = {"CartPoleNoVel-v1": 500, "PendulumNoVel-v1": -218}  # RecurrentPPO's
# The zoo's ppo_lstm.yml. Each run is an integer number of rollouts, which all take about equally long.
PPO_NETWORK = dict(ortho_init=False, activation_fn=th.nn.ReLU, lstm_hidden_size=64, net_arch=dict(pi=[64], vf=[64]))
PPO_RUNS = {
    "CartPoleNoVel-v1": dict(n_envs=8, steps=4096, n_steps=32, batch_size=256, gae_lambda=0.8, gamma=0.98, n_epochs=20)
    | dict(learning_rate=LinearSchedule(1e-3, 0, 1), clip_range=LinearSchedule(0.2, 0, 1)),
    "PendulumNoVel-v1": dict(n_envs=4, steps=4096, n_steps=1024, gae_lambda=0.95, gamma=0.9, n_epochs=10)
    | dict(learning_rate=1e-3, use_sde=True, sde_sample_freq=4),
}


class Heater(gym.Env):
    """
    A first-order plant whose power takes effect ``DEAD_TIME`` steps late. The ambient temperature is hidden.
    The observation is the temperature and the setpoint in °C, and the reward is minus their distance.
    """

    DEAD_TIME = 8
    TIME_CONSTANT = 20
    FULL_POWER_RISE = 60  # above the ambient temperature, in the steady state
    SETPOINT_INTERVAL = 100
    observation_space = gym.spaces.Box(0, 100, (2,))
    action_space = gym.spaces.Discrete(5)  # quarters of the full power

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.temperature = self.ambient = self.np_random.uniform(15, 25)
        self.setpoints = self.np_random.uniform(35, 65, 2)
        self.powers = deque([0.0] * self.DEAD_TIME)
        self.step_count = 0
        return self.get_observation(), {}

    def get_observation(self):
        return np.array([self.temperature, self.setpoints[int(self.step_count >= self.SETPOINT_INTERVAL)]], np.float32)

    def step(self, action):
        self.powers.append(action / 4)
        steady_temperature = self.ambient + self.FULL_POWER_RISE * self.powers.popleft()
        self.temperature += (steady_temperature - self.temperature) / self.TIME_CONSTANT + self.np_random.normal(0, 0.05)
        self.step_count += 1
        observation = self.get_observation()
        return observation, -float(abs(observation[1] - observation[0])), False, self.step_count == 200, {}


class PiController:
    """Its power is continuous, unlike the agent's. It stops integrating while the power is saturated."""

    def __init__(self, gain, integral_time):
        self.gain = gain
        self.integral_time = integral_time

    def predict(self, observation, state, episode_start, deterministic):
        errors = observation[:, 1] - observation[:, 0]
        integrals = np.where(episode_start, 0, 0 if state is None else state)
        powers = self.gain * (errors + integrals / self.integral_time)
        is_winding_up = ((powers > 1) & (errors > 0)) | ((powers < 0) & (errors < 0))
        return 4 * powers.clip(0, 1), integrals + errors * ~is_winding_up


def make_env(task):
    if task == "Heater":
        return Heater()
    return DiscretizeAction(gym.make(task), 5, multidiscrete=True) if task.startswith("Pendulum") else gym.make(task)


def evaluate(agent, task, seed=EVALUATION_SEED, n_episodes=None):
    env = make_vec_env(lambda: make_env(task), 10, seed=seed)
    return round(float(evaluate_policy(agent, env, n_episodes or EPISODES[task])[0]), 1)


def record_temperatures(agent):
    """Return the temperatures and the setpoints of one episode."""
    env = make_vec_env(Heater, seed=EVALUATION_SEED)
    observations = []
    evaluate_policy(agent, env, 1, callback=lambda variables, _: observations.append(variables["observations"][0]))
    return np.array(observations, float).T.round(2).tolist()


def train_and_score(task, history_length, seed):
    def train_model(steps):
        return DuelingDoubleDQN("MlpPolicy", make_env(task), history_length=history_length, seed=seed, device="cpu").learn(
            steps
        )

    train_model(200)  # loads the compiled kernels
    start = time.process_time()
    model = train_model(STEPS)
    result = dict(seconds=round(time.process_time() - start, 1), score=evaluate(model, task))
    return result | (dict(episode=record_temperatures(model)) if task == "Heater" and seed == SEEDS[0] else {})


def tune_pi_controller(agent):
    """Search a coarse grid and then a fine one, on other episodes than those of the score."""

    def find_best(gains, integral_times):
        return max(product(gains, integral_times), key=lambda pair: evaluate(PiController(*pair), "Heater", 0, 10))

    gain, integral_time = find_best(np.geomspace(0.005, 0.08, 9), np.geomspace(5, 80, 9))
    factors = np.geomspace(2**-0.5, 2**0.5, 9)
    controller = PiController(*map(float, find_best(gain * factors, integral_time * factors)))
    return vars(controller) | dict(score=evaluate(controller, "Heater"), episode=record_temperatures(controller))


def time_recurrent_ppo(agent, env_id):
    settings = dict(PPO_RUNS[env_id])
    steps = settings.pop("steps")
    env = VecNormalize(make_vec_env(env_id, settings.pop("n_envs"), seed=SEEDS[0]), gamma=settings["gamma"])
    model = RecurrentPPO("MlpLstmPolicy", env, policy_kwargs=PPO_NETWORK, seed=SEEDS[0], device="cpu", **settings)
    start = time.process_time()
    model.learn(steps)
    return dict(steps=model.num_timesteps, seconds=round(time.process_time() - start, 1))


def get_runs(task, history_length):
    seeds = SEEDS if history_length > 1 else SEEDS[:1]
    return [measured("history", train_and_score, task=task, history_length=history_length, seed=seed) for seed in seeds]


def print_tables():
    pi_score = measured("history", tune_pi_controller, agent="PI")["score"]
    references = {task: f"{score} (RecurrentPPO)" for task, score in PUBLISHED_SCORES.items()}
    references["Heater"] = f"{pi_score:.0f} (tuned PI controller)"
    score_rows = []
    time_rows = []
    for task, reference in references.items():
        runs = get_runs(task, HISTORY_LENGTH)
        if task in PPO_RUNS:
            ppo = measured("history", time_recurrent_ppo, agent="RecurrentPPO", env_id=task)
            seconds = np.mean([run["seconds"] for run in runs])
            ppo_seconds = ppo["seconds"] * STEPS / ppo["steps"]
            ppo_run = f"{ppo['seconds']} for {ppo['steps']:,} steps"
            time_rows.append([task, f"{seconds:.0f}", ppo_run, f"{ppo_seconds:.0f}", f"{ppo_seconds / seconds:.1f}"])
        scores = [", ".join(f"{run['score']:.0f}" for run in each) for each in (get_runs(task, 1), runs)]
        score_rows.append([task, *scores, reference])
    print_table(["Task", "No history", f"`history_length={HISTORY_LENGTH}`", "Reference"], score_rows)
    print_table(["CPU seconds", "With a history", "RecurrentPPO, measured", "RecurrentPPO, extrapolated", "Ratio"], time_rows)


def draw():
    figure, axes = figures.create_figure()
    figure.set_size_inches(7, 3.4)
    ax = axes[0, 0]
    for label, run in (
        (f"history_length={HISTORY_LENGTH}", get_runs("Heater", HISTORY_LENGTH)[0]),
        ("no history", get_runs("Heater", 1)[0]),
        ("tuned PI controller", measured("history", tune_pi_controller, agent="PI")),
    ):
        temperatures, setpoints = run["episode"]
        ax.plot(temperatures, label=label)
    ax.plot(setpoints, label="setpoint", **figures.REFERENCE_LINE_STYLE)
    ax.set(xlabel="step", ylabel="temperature (°C)", title="A heater with eight steps of dead time")
    ax.legend(frameon=False)
    figures.save(figure, "history")


if __name__ == "__main__":
    th.set_num_threads(1)
    print_tables()
    draw()
