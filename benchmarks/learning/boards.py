"""Snake on an 8 x 8 board, with each policy's defaults."""

import time
from collections import deque

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.harness import print_table
from benchmarks.records import measured
from sb3_dueling import DuelingDoubleDQN

POLICIES = ("CnnPolicy", "MultiInputPolicy", "MlpPolicy")
SEEDS = range(400, 403)
STEPS = 100_000


class Snake(gym.Env):
    """The planes show the head, the body and the food. Food pays 1, and a collision costs 1 and ends the episode."""

    SIDE = 8
    MAX_STEPS_WITHOUT_FOOD = 100
    MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))
    observation_space = spaces.Box(0, 1, (3, SIDE, SIDE), np.float32)
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.body = deque([(4, 4), (4, 3)])
        self.add_food()
        return self.get_observation(), {}

    def add_food(self):
        free_cells = [cell for cell in np.ndindex(self.SIDE, self.SIDE) if cell not in self.body]
        self.food = free_cells[self.np_random.integers(len(free_cells))]
        self.steps_without_food = 0

    def get_observation(self):
        planes = np.zeros(self.observation_space.shape, np.float32)
        for cell in self.body:
            planes[1][cell] = 1
        planes[0][self.body[0]] = planes[2][self.food] = 1
        return planes

    def step(self, action):
        head = tuple(position + change for position, change in zip(self.body[0], self.MOVES[action], strict=True))
        if not (min(head) >= 0 and max(head) < self.SIDE) or (head in self.body and head != self.body[-1]):
            return self.get_observation(), -1.0, True, False, {}
        self.body.appendleft(head)
        self.steps_without_food += 1
        has_eaten = head == self.food
        is_full = has_eaten and len(self.body) == self.SIDE**2
        if not has_eaten:
            self.body.pop()
        elif not is_full:
            self.add_food()
        return self.get_observation(), float(has_eaten), is_full, self.steps_without_food >= self.MAX_STEPS_WITHOUT_FOOD, {}


def make_env(policy):
    if policy != "MultiInputPolicy":
        return Snake()
    return TransformObservation(Snake(), lambda planes: dict(board=planes), spaces.Dict(board=Snake.observation_space))


def train_and_score(policy, seed, steps=STEPS, **settings):
    start = time.process_time()
    model = DuelingDoubleDQN(policy, make_env(policy), seed=seed, device="cpu", **settings).learn(steps)
    seconds = time.process_time() - start
    env = make_vec_env(lambda: gym.wrappers.ClipReward(make_env(policy), 0, 1), 10, seed=1_000_000 + 10 * seed)
    return dict(score=round(float(evaluate_policy(model, env, 50)[0]), 1), seconds=round(seconds))


def print_tables():
    rows = []
    for policy in POLICIES:
        runs = [measured("boards", train_and_score, policy=policy, seed=seed, steps=STEPS) for seed in SEEDS]
        rows.append([f"`{policy}`", *(", ".join(str(run[name]) for run in runs) for name in ("score", "seconds"))])
    print_table(["Policy", "Food per episode", "Seconds"], rows)


if __name__ == "__main__":
    th.set_num_threads(1)
    print_tables()
