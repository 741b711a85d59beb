"""Reference policies for the poor and the best scores. Each takes the unwrapped env, and may read its state."""

from collections import deque
from functools import cache

import gymnasium as gym
import numpy as np


def random(env, observation):
    return env.action_space.sample()


def always(action):
    return lambda env, observation: action


def get_env_best_action(env, observation):
    return env.get_best_action()


def usual_outcome(env, observation):
    """Take the risky action in the state where its most likely reward is positive."""
    return int(env.state == 0)


def cartpole(env, observation):
    return int(np.dot(env.state, (0.1, 0.5, 10, 2)) > 0)


@cache
def _solve_mountain_car(size=400):
    """Value iteration on a grid. Return the steps left after each action, as a function of position and speed."""
    from scipy.ndimage import map_coordinates

    def get_remaining_steps(steps, position, speed):
        speed = np.clip(np.add.outer((-0.001, 0, 0.001), speed) - 0.0025 * np.cos(3 * position), -0.07, 0.07)
        position = np.clip(position + speed, -1.2, 0.6)
        speed = np.where(position <= -1.2, np.maximum(speed, 0), speed)
        cells = np.array([(position + 1.2) / 1.8, (speed + 0.07) / 0.14]) * (size - 1)
        return np.where((position >= 0.5) & (speed >= 0), 0, map_coordinates(steps, cells, order=1, mode="nearest"))

    grid = np.meshgrid(np.linspace(-1.2, 0.6, size), np.linspace(-0.07, 0.07, size), indexing="ij")
    steps = np.zeros((size, size))
    for _ in range(130):
        steps = 1 + get_remaining_steps(steps, *grid).min(0)
    return lambda position, speed: get_remaining_steps(steps, position, speed)


def mountain_car(env, observation):
    return int(_solve_mountain_car()(*env.state).argmin())


def lunar_lander(env, observation):
    from gymnasium.envs.box2d.lunar_lander import heuristic

    return heuristic(env, observation)


@cache
def _solve_toy_text(name):
    table = gym.make(name).unwrapped.P
    values = np.zeros(len(table))
    for _ in range(300):
        q = [
            [sum(p * (r + 0.99 * values[s] * (not done)) for p, s, r, done in rows) for rows in table[state].values()]
            for state in range(len(table))
        ]
        values = np.max(q, 1)
    return np.argmax(q, 1)


def toy_text(env, observation):
    """Value iteration on the env's own table."""
    return int(_solve_toy_text(env.spec.id)[env.s])


def blackjack(env, observation):
    """The best rule, from figure 5.2 of Sutton and Barto."""
    total, dealer, soft = observation
    if soft:
        return int(total < (18 if 2 <= dealer <= 8 else 19))
    return int(total < (12 if 4 <= dealer <= 6 else 13 if dealer in (2, 3) else 17))


def minigrid(env, observation):
    """Breadth-first search over (x, y, heading, stage). The stage is 1 with the key in hand, and 2 with the door open."""
    is_door_open = any(cell and cell.type == "door" and cell.is_open for cell in env.grid.grid)
    start = (*env.agent_pos, env.agent_dir, 2 if is_door_open else int(env.carrying is not None))
    queue = deque([start])
    first_actions = {start: None}
    while True:
        x, y, heading, stage = state = queue.popleft()
        if getattr(env.grid.get(x, y), "type", None) == "goal":
            return first_actions[state]
        dx, dy = ((1, 0), (0, 1), (-1, 0), (0, -1))[heading]
        ahead = getattr(env.grid.get(x + dx, y + dy), "type", None)
        moves = {env.actions.left: (x, y, (heading - 1) % 4, stage), env.actions.right: (x, y, (heading + 1) % 4, stage)}
        if ahead in (None, "goal") or (ahead == "key" and stage > 0) or (ahead == "door" and stage == 2):
            moves[env.actions.forward] = (x + dx, y + dy, heading, stage)
        elif (ahead, stage) in (("key", 0), ("door", 1)):
            moves[env.actions.toggle if stage else env.actions.pickup] = (x, y, heading, stage + 1)
        for action, next_state in moves.items():
            if next_state not in first_actions:
                first_actions[next_state] = action if state == start else first_actions[state]
                queue.append(next_state)


def deep_sea(env, observation):
    return env.inner._action_mapping[env.inner._row, env.inner._column]


def bandit(env, observation):
    return env.inner._rewards.argmax()


def catch(env, observation):
    return 1 + np.sign(env.inner._ball_x - env.inner._paddle_x)


def umbrella(env, observation):
    return env.inner._need_umbrella
