"""The recipe in hyperparams/atari_fast.yml, as a zoo command and as an env and a model."""

import sys

import torch as th
from stable_baselines3.common.utils import LinearSchedule

from sb3_dueling.envs.atari import AtariVecEnv
from sb3_dueling.zoo.atari_fast import hyperparams

ZOO_KEYS = ("n_envs", "n_timesteps", "vec_env_wrapper", "env_kwargs", "env_wrapper", "frame_stack", "callback")
TINY_SETTINGS = dict(n_envs=2, batch_size=4, buffer_size=200, learning_starts=24, train_freq=4, gradient_steps=1)
TINY_STEPS = 48


def get_overrides(options):
    """The settings of ``-params`` and ``--tiny``."""
    pairs = (param.split(":", 1) for param in options.params)
    overrides = {name: eval(value) for name, value in pairs}  # as the zoo does
    if options.tiny:
        overrides |= TINY_SETTINGS | dict(bfloat16=False, env_kwargs=dict(max_num_frames_per_episode=80))
    return overrides


def read_recipe(options):
    return hyperparams["atari"] | get_overrides(options)


def get_env_arguments(settings):
    """The keyword arguments that ``make_native`` passes to ``AtariVecEnv``."""
    (wrapper,) = settings["vec_env_wrapper"]
    arguments = {} if isinstance(wrapper, str) else dict(*wrapper.values())
    return arguments | dict(env_kwargs=settings.get("env_kwargs", {}) | arguments.get("env_kwargs", {}))


def make_env(game, settings, seed=0, **overrides):
    return AtariVecEnv(game, settings["n_envs"], seed, **get_env_arguments(settings) | overrides)


def make_model(algorithm, env, settings, device):
    arguments = {name: value for name, value in settings.items() if name not in ZOO_KEYS}
    for name in ("policy_kwargs", "replay_buffer_kwargs"):
        if isinstance(arguments.get(name), str):
            arguments[name] = eval(arguments[name], dict(nn=th.nn, th=th))  # as the zoo does
    if isinstance(arguments.get("learning_rate"), str):
        arguments["learning_rate"] = LinearSchedule(float(arguments["learning_rate"].removeprefix("lin_")), 0.0, 1.0)
    # With a seed, as in the zoo, SB3 restricts cuDNN to deterministic algorithms.
    return algorithm(env=env, device=device, seed=0, **arguments)


def build_zoo_command(script, game, options):
    arguments = f"-m rl_zoo3.{script} --algo dueling_dqn --env {game} --device {options.device} --seed {options.seed}"
    return [sys.executable, *arguments.split(), "-f", options.directory]


def build_train_command(game, steps, options, **overrides):
    arguments = f"--conf sb3_dueling.zoo.atari_fast --eval-freq -1 --log-interval 1000 -n {steps}".split()
    params = [f"{name}:{value!r}" for name, value in (get_overrides(options) | overrides).items()]
    return build_zoo_command("train", game, options) + arguments + (["-params", *params] if params else [])
