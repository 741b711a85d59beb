"""The zoo's evaluation loops call ``predict(obs)`` with no mask, so their envs have to attach it to the observations."""

import sys
from functools import wraps
from pathlib import Path
from typing import Any

import rl_zoo3.utils
import yaml
from stable_baselines3.common.vec_env import VecEnv

from sb3_dueling.masks import VecMaskedObservations, has_action_masks, has_mask_key
from sb3_dueling.zoo import ALGO


def wrap_with_masks(env: VecEnv) -> VecEnv:
    """Wrap ``env``, whose infos may hold masks, unless its only masks are in the observations, which ``predict`` reads."""
    return env if has_mask_key(env.observation_space) and not has_action_masks(env) else VecMaskedObservations(env)


def is_dueling_run(stats_path: str | None) -> bool:
    """The zoo does not pass the algorithm to ``create_test_env``, but it saves the run's arguments in ``stats_path``."""
    if stats_path is None or not (args_path := Path(stats_path, "args.yml")).is_file():
        return False
    return yaml.load(args_path.read_text(), yaml.UnsafeLoader).get("algo") == ALGO  # as the zoo reads it


def patch_create_test_env() -> None:
    """Mask the envs of ``enjoy``, ``record_video`` and ``push_to_hub`` for runs of ``dueling_dqn``."""
    original_create_test_env = rl_zoo3.utils.create_test_env

    @wraps(original_create_test_env)
    def create_test_env(env_id: str, n_envs: int = 1, stats_path: str | None = None, *args: Any, **kwargs: Any) -> VecEnv:
        env = original_create_test_env(env_id, n_envs, stats_path, *args, **kwargs)
        return wrap_with_masks(env) if is_dueling_run(stats_path) else env

    # These modules import the function by name. Those that are not loaded yet will import the new one.
    for name in ("rl_zoo3", "rl_zoo3.utils", "rl_zoo3.enjoy"):
        if name in sys.modules:
            vars(sys.modules[name])["create_test_env"] = create_test_env
