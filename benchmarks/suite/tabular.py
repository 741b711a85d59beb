"""Built-in envs that are small enough to solve exactly."""

import math
from bisect import bisect
from functools import cache
from itertools import accumulate

import gymnasium as gym
import numpy as np
from gymnasium import spaces

END = None


class Tabular(gym.Env):
    """
    A subclass lists its ``starts``, which are equally likely, and the ``outcomes`` of each action. No state may recur.

    ``info["score"]`` sums to a low-variance estimate of the return: the optimal return minus each action's regret.
    """

    starts = (0,)

    def __init__(self):
        self.best_return = self.value()

    @classmethod
    def outcomes(cls, state, action):
        """Return rows of (probability, next state or END, reward)."""
        raise NotImplementedError

    @classmethod
    @cache
    def _get_transitions(cls, state, action):
        rows = cls.outcomes(state, action)
        return rows, list(accumulate(row[0] for row in rows))[:-1]

    @classmethod
    @cache
    def q_values(cls, state, combine=max):
        """Return the undiscounted Q-values of the optimal policy, or with ``combine=np.mean`` of the random policy."""
        return tuple(
            sum(
                p * (r + (0 if s is END else combine(cls.q_values(s, combine))))
                for p, s, r in cls._get_transitions(state, action)[0]
            )
            for action in range(cls.action_space.n)
        )

    @classmethod
    def value(cls, combine=max):
        return float(np.mean([combine(cls.q_values(state, combine)) for state in cls.starts]))

    def get_best_action(self):
        return int(np.argmax(self.q_values(self.state, max)))

    def observe(self):
        if isinstance(self.observation_space, spaces.Discrete):
            return self.state
        return np.array(self.state, self.observation_space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.starts[self.np_random.integers(len(self.starts))]
        self.is_first_step = True
        return self.observe(), {}

    def step(self, action):
        values = self.q_values(self.state, max)
        score = values[action] - max(values) + (self.best_return if self.is_first_step else 0)
        rows, cumulative_probabilities = self._get_transitions(self.state, int(action))
        _, state, reward = rows[bisect(cumulative_probabilities, self.np_random.random())]
        self.state = self.state if state is END else state
        self.is_first_step = False
        return self.observe(), float(reward), state is END, False, dict(score=score)


class Gamble(Tabular):
    """Action 0 has reward 0. Action 1 has reward 1, or -100 with probability 0.05. In state 1 the signs are reversed."""

    observation_space = action_space = spaces.Discrete(2)
    starts = (0, 1)

    @classmethod
    def outcomes(cls, state, action):
        reward = action * (1, -1)[state]
        return [(0.95, END, reward), (0.05, END, -100 * reward)]


class ThreeChoices(Tabular):
    """Each step has its own correct action, and the first has the smallest reward."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(4)
    CORRECT_ACTIONS = (2, 0, 3)
    REWARDS = (1, 3, 3)

    @classmethod
    def outcomes(cls, state, action):
        return [(1, state + 1 if state < 2 else END, cls.REWARDS[state] * (action == cls.CORRECT_ACTIONS[state]))]


class Ladder(Tabular):
    """Actions 0, 1, 0, 1 earn a reward of 1. In state 0, action 2 terminates with 0.5. Any other terminates with 0."""

    observation_space = spaces.Discrete(4)
    action_space = spaces.Discrete(3)

    @classmethod
    def outcomes(cls, state, action):
        if action != state % 2:
            return [(1, END, 0.5 if (state, action) == (0, 2) else 0)]
        return [(1, END, 1) if state == 3 else (1, state + 1, 0)]


class Bridge(Tabular):
    """In each of 50 states, one of three actions advances with a reward of 1. The others end the episode."""

    SAFE = tuple(map(int, "20110221012002112010220101221002120110202112001210"))
    observation_space = spaces.Discrete(len(SAFE))
    action_space = spaces.Discrete(3)

    @classmethod
    def outcomes(cls, state, action):
        is_safe = action == cls.SAFE[state]
        return [(1, state + 1 if is_safe and state + 1 < len(cls.SAFE) else END, is_safe)]


class Inventory(Tabular):
    """Order 0 to 10 items on each of 30 days. The observation is (stock, days left), and the reward is the profit."""

    CAPACITY = 20
    DAYS = 30
    MEAN_DEMAND = 4
    PRICE = 900
    COST = 500
    DELIVERY = 800
    STORAGE = 60
    observation_space = spaces.Box(0, np.array([CAPACITY, DAYS]), dtype=np.int64)
    action_space = spaces.Discrete(11)
    starts = ((0, DAYS),)

    @classmethod
    def outcomes(cls, state, action):
        stock = min(state[0] + action, cls.CAPACITY)
        days = state[1] - 1
        order_cost = cls.COST * action + cls.DELIVERY * (action > 0)
        probabilities = [math.exp(-cls.MEAN_DEMAND) * cls.MEAN_DEMAND**n / math.factorial(n) for n in range(stock)]  # Poisson
        return [
            (p, (stock - sold, days) if days else END, cls.PRICE * sold - cls.STORAGE * (stock - sold) - order_cost)
            for sold, p in enumerate([*probabilities, 1 - sum(probabilities)])
        ]


class Maintenance(Tabular):
    """Run, service or replace a machine in each of 52 weeks. The observation is (wear, weeks left). Rewards are costs."""

    MAX_WEAR = 9
    WEEKS = 52
    SCRAP = 15
    SERVICE = 400
    REPLACEMENT = 1000
    BREAKDOWN = 3000
    observation_space = spaces.Box(0, np.array([MAX_WEAR, WEEKS], np.float32))
    action_space = spaces.Discrete(3)
    starts = ((0, WEEKS), (3, WEEKS), (6, WEEKS))

    @classmethod
    def outcomes(cls, state, action):
        wear = (state[0], max(state[0] - 3, 0), 0)[action]
        weeks = state[1] - 1
        cost = cls.SCRAP * wear + (0, cls.SERVICE, cls.REPLACEMENT)[action]
        risk = 0.4 * (wear / cls.MAX_WEAR) ** 3
        rows = [
            (risk, 0, cost + cls.BREAKDOWN),
            (0.4 * (1 - risk), wear, cost),
            (0.6 * (1 - risk), min(wear + 1, cls.MAX_WEAR), cost),
        ]
        return [(p, (next_wear, weeks) if weeks else END, -total_cost) for p, next_wear, total_cost in rows]


class Sale(Tabular):
    """Accept or reject each of ten offers. The observation is (offer, offers left). The last offer must be accepted."""

    OFFERS = range(200_000, 400_001, 5_000)
    observation_space = spaces.Box(0, np.array([OFFERS[-1], 9], np.float32))
    action_space = spaces.Discrete(2)
    starts = tuple((offer, 9) for offer in OFFERS)

    @classmethod
    def outcomes(cls, state, action):
        offer, offers_left = state
        if action or not offers_left:
            return [(1, END, offer)]
        return [(1 / len(cls.OFFERS), (next_offer, offers_left - 1), 0) for next_offer in cls.OFFERS]
