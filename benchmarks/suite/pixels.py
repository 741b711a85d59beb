"""Tasks with image observations."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Catch(gym.Env):
    """A ball falls two pixels per step, and a six-pixel paddle moves three. The reward is 1 for a catch, -1 for a miss."""

    action_space = spaces.Discrete(3)

    def __init__(self, size=40):
        self.size = size
        self.observation_space = spaces.Box(0, 255, (size, size, 1), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row = 0
        self.ball = self.np_random.integers(self.size - 1)
        self.paddle = self.np_random.integers(self.size - 5)
        return self.observe(), {}

    def observe(self):
        image = np.zeros(self.observation_space.shape, np.uint8)
        image[self.row : self.row + 2, self.ball : self.ball + 2] = image[-2:, self.paddle : self.paddle + 6] = 255
        return image

    def get_best_action(self):
        return 1 + int(np.sign(int((self.ball - self.paddle - 2) / 2)))

    def step(self, action):
        self.row = self.row + 2
        self.paddle = min(max(self.paddle + 3 * (action - 1), 0), self.size - 6)
        landed = self.row >= self.size - 2
        return self.observe(), landed * (1.0 if -2 < self.ball - self.paddle < 6 else -1.0), landed, False, {}


def make_minigrid(env_id):
    """Return the env with its unmodified 7 x 7 x 3 view."""
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gym.make(env_id))
