"""Train one agent on one task, in one env on one thread, and score its final model."""

import time
from functools import cache

import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import DtypeObservation
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from threadpoolctl import threadpool_limits

from .ablation import patch_agent
from .scoring import compute_standard_error, evaluate_episodes
from .tasks import TASKS


@cache
def load_dueling_class():
    from sb3_dueling import DuelingDoubleDQN

    DuelingDoubleDQN("MlpPolicy", "CartPole-v1", device="cpu").learn(1500)  # compiles the kernels, before timing
    return DuelingDoubleDQN


def make_normalized_env(task, seed):
    space = task.make().observation_space
    is_box = isinstance(space, spaces.Box)
    # PPO stores observations in the space's dtype, which would truncate normalized values to integers.
    wrapper = (lambda env: DtypeObservation(env, np.float32)) if is_box and space.dtype.kind in "iu" else None
    return VecNormalize(make_vec_env(task.make, seed=seed, wrapper_class=wrapper), norm_obs=is_box)


def run_job(job):
    """Any agent except the three peers is a DuelingDoubleDQN. ``options`` is Python source for constructor arguments."""
    agent, options, name, seed = job
    task = TASKS[name]
    th.set_num_threads(1)
    threadpool_limits(1)
    algo_class = {"dqn": DQN, "ppo": PPO, "ppo-normalized": PPO}.get(agent) or load_dueling_class()
    env = make_normalized_env(task, seed) if agent == "ppo-normalized" else make_vec_env(task.make, seed=seed)
    model = algo_class(task.policy, env, seed=seed, device="cpu", **eval(options or "{}", dict(nn=th.nn)))

    start = time.process_time()
    with patch_agent(agent):
        model.learn(task.steps)
    cpu_seconds = time.process_time() - start

    normalize = env.normalize_obs if isinstance(env, VecNormalize) else np.asarray
    scores = evaluate_episodes(
        task, lambda _, observations: model.predict(normalize(np.array(observations)), deterministic=True)[0], seed
    )
    return dict(
        agent=agent,
        options=options,
        task=name,
        seed=seed,
        steps=task.steps,
        score=float(scores.mean()),
        score_error=compute_standard_error(scores),
        normalized_score=float(task.normalize_score(scores.mean())),
        cpu_seconds=round(cpu_seconds, 2),
    )
