"""Evaluate a policy on a task. An episode's score is the sum of ``info["score"]`` if present, else of the rewards."""

import math

import numpy as np

MAX_ENVS = 50
SEED_OFFSET = 1_000_000


def evaluate_episodes(task, act, seed, episodes=None):
    """Return the episodes' scores. ``act`` maps lists of envs and of their observations to actions."""
    episodes = episodes or task.episodes
    envs = [(task.make_for_evaluation or task.make)() for _ in range(min(episodes, MAX_ENVS))]
    observations = []
    for env_seed, env in enumerate(envs, SEED_OFFSET + MAX_ENVS * seed):
        env.action_space.seed(env_seed + SEED_OFFSET)
        observations.append(env.reset(seed=env_seed)[0])
    # Each env runs the same number of episodes, to avoid a bias toward short ones.
    scores = np.zeros((len(envs), math.ceil(episodes / len(envs))))
    episode_counts = [0] * len(envs)
    while active_indices := [index for index, count in enumerate(episode_counts) if count < scores.shape[1]]:
        for index, action in zip(
            active_indices,
            act([envs[index] for index in active_indices], [observations[index] for index in active_indices]),
            strict=True,
        ):
            observations[index], reward, terminated, truncated, info = envs[index].step(
                action if np.ndim(action) else int(action)
            )
            scores[index, episode_counts[index]] += info.get("score", reward)
            if terminated or truncated:
                episode_counts[index] += 1
                observations[index] = envs[index].reset()[0]
    return scores.ravel()


def evaluate_controller(task, controller, episodes=None):
    return evaluate_episodes(
        task, lambda envs, observations: map(controller, [env.unwrapped for env in envs], observations), 0, episodes
    )


def compute_standard_error(scores):
    return float(scores.std() / math.sqrt(len(scores)))
