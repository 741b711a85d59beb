"""Train one agent from a zoo-style configuration on one thread, and score its final model."""

import time
from functools import partial
from importlib.resources import files

import gymnasium as gym
import numpy as np
import torch as th
import yaml
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import LinearSchedule

from benchmarks.harness import ROOT

CURVE_POINTS = 50
EVALUATION_SEED_OFFSET = 1_000_000


def read_config(name, block):
    """Return ``block`` of the zoo's YAML file (``name="dqn"``) or of one in hyperparams/, as constructor arguments."""
    directory = files("rl_zoo3") if name == "dqn" else ROOT
    config = dict(yaml.safe_load((directory / "hyperparams" / f"{name}.yml").read_text())[block])
    if "policy_kwargs" in config:
        config["policy_kwargs"] = eval(config["policy_kwargs"], dict(nn=th.nn))  # as the zoo does
    if isinstance(config.get("learning_rate"), str):
        config["learning_rate"] = LinearSchedule(float(config["learning_rate"].removeprefix("lin_")), 0.0, 1.0)
    return config


class LearningCurveCallback(BaseCallback):
    """Records rows of (steps, CPU seconds, mean return of the training episodes since the previous row)."""

    def __init__(self, total_steps):
        super().__init__()
        self.interval = total_steps / CURVE_POINTS
        self.rows = []
        self.returns = []
        self.steps = 0
        self.start = time.process_time()

    def _on_step(self):
        for info in self.locals["infos"]:
            self.steps += 1
            if "episode" in info:
                self.returns.append(info["episode"]["r"])
        if self.returns and self.steps >= (len(self.rows) + 1) * self.interval:
            self.rows.append((self.steps, round(time.process_time() - self.start, 2), round(float(np.mean(self.returns)), 2)))
            self.returns = []
        return True


def train_and_score(algo, task, seed, config, episodes=100):
    """``config`` may also hold ``call_length`` and ``reset_num_timesteps``, to split the budget over calls."""
    th.set_num_threads(1)
    if algo == "dqn":
        algo_class = DQN
    else:
        from sb3_dueling import DuelingDoubleDQN as algo_class
    # As the zoo does: for an env ID, SB3 sets a render mode, which slows LunarLander. CliffWalking has no time limit.
    make_env = partial(gym.make, task, max_episode_steps=gym.spec(task).max_episode_steps or 200)
    config = dict(config)
    steps = int(config.pop("n_timesteps"))
    call_length = config.pop("call_length", steps)
    reset_num_timesteps = config.pop("reset_num_timesteps", True)
    model = algo_class(env=make_vec_env(make_env, config.pop("n_envs", 1), seed=seed), seed=seed, device="cpu", **config)

    model.set_logger(Logger(None, []))  # otherwise each call would create a log directory
    curve = LearningCurveCallback(steps)
    start = time.perf_counter()
    for _ in range(steps // call_length):
        model.learn(call_length, callback=curve, reset_num_timesteps=reset_num_timesteps)
    seconds = time.perf_counter() - start
    cpu_seconds = time.process_time() - curve.start

    score, _ = evaluate_policy(model, make_vec_env(make_env, 10, seed=EVALUATION_SEED_OFFSET + 10 * seed), episodes)
    training_return = float(np.mean([episode["r"] for episode in model.ep_info_buffer]))
    return dict(
        task=task,
        seed=seed,
        steps=steps,
        score=float(score),
        training_return=training_return,
        seconds=seconds,
        cpu_seconds=cpu_seconds,
        curve=curve.rows,
    )
