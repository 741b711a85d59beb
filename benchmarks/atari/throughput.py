"""Steps a second on Pong after a warm-up: the emulators alone, our agent, and SB3's DQN."""

import time
from contextlib import closing

import numpy as np
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

from benchmarks.atari import gpu_recipe
from benchmarks.atari.speed import PONG, steps_per_second
from benchmarks.harness import seconds_per_call
from benchmarks.learning.training_run import read_config
from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.envs.atari import AtariVecEnv

# On 16 cores, 256 envs raise atari_fast's throughput by only 11%, and each env takes 0.2 s to create.
BATCH_SETTINGS = dict(n_envs=64, batch_size=256, train_freq=1, gradient_steps=1)
UPDATES_PER_CALL = 4


def get_duration(options):
    """The seconds of one measurement."""
    return 0.01 if options.tiny else 3.0


def get_batch_settings(options):
    return gpu_recipe.TINY_SETTINGS if options.tiny else BATCH_SETTINGS


def measure_emulators(options):
    generator = np.random.default_rng(0)
    n_envs = get_batch_settings(options)["n_envs"]
    start = time.perf_counter()
    with closing(AtariVecEnv(PONG, n_envs, seed=0)) as env:
        env.reset()
        setup_seconds = time.perf_counter() - start
        seconds = seconds_per_call(
            lambda: env.step(generator.integers(env.action_space.n, size=n_envs)), get_duration(options) / 2
        )
    yield dict(n_envs=n_envs, steps_per_second=round(n_envs / seconds), setup_seconds=round(setup_seconds, 1))


def measure_nature_network(options):
    settings = dict(policy="NatureCnnPolicy", bfloat16=True, buffer_size=200_000, n_steps=3, tau=0.005)
    settings |= get_batch_settings(options)
    yield measure_agent(DuelingDoubleDQN, AtariVecEnv(PONG, settings["n_envs"], seed=0), settings, options)


def measure_recipe(options):
    settings = gpu_recipe.read_recipe(options)
    yield measure_agent(DuelingDoubleDQN, gpu_recipe.make_env(PONG, settings), settings, options)


def compare_with_sb3(options):
    """Both agents in float32 with the zoo's dqn.yml: first with native envs and large batches, then unchanged."""
    zoo_settings = read_config("dqn", "atari") | (dict(buffer_size=200, batch_size=4) if options.tiny else {})
    # Two streams of 256 have as many parameters as SB3's one layer of 512.
    networks = {DQN: {}, DuelingDoubleDQN: dict(policy="NatureCnnPolicy", policy_kwargs=dict(stream_arch=[256]))}
    batch_settings = get_batch_settings(options)
    for algorithm, network in networks.items():
        env = AtariVecEnv(PONG, batch_settings["n_envs"], seed=0)
        yield measure_agent(algorithm, env, zoo_settings | network | batch_settings, options)
    for algorithm, network in networks.items():
        env = VecFrameStack(make_atari_env(PONG, seed=0), 4)
        yield measure_agent(algorithm, env, zoo_settings | network, options)


def measure_update_seconds(model, options):
    synchronize = th.get_device_module(options.device).synchronize
    model.train(UPDATES_PER_CALL, model.batch_size)
    synchronize()
    # A fixed count: in a fixed time, the host can queue many seconds of work on the device.
    call_count = 1 if options.tiny else 20
    start = time.perf_counter()
    for _ in range(call_count):
        model.train(UPDATES_PER_CALL, model.batch_size)
    synchronize()
    return (time.perf_counter() - start) / (call_count * UPDATES_PER_CALL)


def measure_agent(algorithm, env, settings, options):
    rollout_steps = env.num_envs * settings["train_freq"]
    learning_starts = 16 * env.num_envs
    # As in most of a real run, nearly all actions are greedy.
    settings = settings | dict(learning_starts=learning_starts, exploration_initial_eps=0.01, exploration_final_eps=0.01)
    short_run_steps = rollout_steps * (1 if options.tiny else 20)
    with closing(env):
        start = time.perf_counter()
        model = gpu_recipe.make_model(algorithm, env, settings, options.device)
        model.learn(learning_starts + short_run_steps)
        th.get_device_module(options.device).synchronize()
        warm_up_seconds = time.perf_counter() - start
        estimated_rate = steps_per_second(model, short_run_steps)
        rate = steps_per_second(model, max(short_run_steps, int(estimated_rate * get_duration(options))))
        update_seconds = measure_update_seconds(model, options)
    return dict(
        algorithm=algorithm.__name__,
        n_envs=env.num_envs,
        **{name: settings.get(name) for name in ("policy", "batch_size", "train_freq", "gradient_steps")},
        bfloat16=settings.get("bfloat16", False),
        steps_per_second=round(rate),
        update_ms=round(update_seconds * 1e3, 3),
        warm_up_seconds=round(warm_up_seconds, 1),  # construction and graph capture
    )
