"""
The Atari recipe for CPUs: the seconds of the complete zoo command, and the last model's score in greedy games.

    python -m benchmarks.atari.cpu_recipe                     # every row
    python -m benchmarks.atari.cpu_recipe PongNoFrameskip-v4 --gif   # one game, and docs/figures/pong.gif of its first seed
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack

from benchmarks.atari.scores import read_learning_curve
from benchmarks.atari.speed import PONG, steps_per_second
from benchmarks.harness import ROOT, print_table
from benchmarks.learning.training_run import read_config
from benchmarks.records import measured
from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.envs.atari import AtariVecEnv

# For each run: the recipe, the steps, PyTorch's threads and the seed. The ALE/ games have sticky actions.
GAMES = {
    "PongNoFrameskip-v4": [("atari_cpu", 450_000, 2, seed) for seed in (400, 401, 402)],
    "ALE/Pong-v5": [("atari_cpu", 800_000, 1, 300), ("atari_cpu", 1_100_000, 1, 301)],
    "ALE/Breakout-v5": [("atari_cpu", 1_400_000, 1, 300), ("atari_cpu", 2_000_000, 2, 301)],
    "ALE/Qbert-v5": [("atari_cpu", 600_000, 1, 300)],
    "ALE/Seaquest-v5": [("atari_cpu", 1_000_000, 1, 300)],
    "ALE/SpaceInvaders-v5": [("atari_cpu", 1_300_000, 1, 300)],
}
N_GAMES = 24


def read_screen_size(model):
    return model.observation_space.shape[-1]


def train_and_score(game, recipe, steps, threads, seed, gif=False):
    with tempfile.TemporaryDirectory() as directory:
        command = f"-m rl_zoo3.train --algo dueling_dqn --conf sb3_dueling.zoo.{recipe} --eval-freq -1 --env {game} -n {steps}"
        options = f"--seed {seed} --num-threads {threads} --device cpu --verbose 0"
        start = time.perf_counter()
        start_times = os.times()
        subprocess.run(
            [sys.executable, *command.split(), *options.split(), "-f", directory], check=True, stdout=subprocess.DEVNULL
        )
        seconds = time.perf_counter() - start
        cpu_seconds = sum(os.times()[2:4]) - sum(start_times[2:4])
        (model_path,) = Path(directory).rglob("*.zip")
        model = DuelingDoubleDQN.load(model_path)
        curve = read_learning_curve(model_path.parent, frame_skip=4)
    env = AtariVecEnv(game, 8, 1_000_000 + 10 * seed, screen_size=read_screen_size(model), n_threads=1)
    scores, _ = evaluate_policy(model, env, N_GAMES, return_episode_rewards=True)
    if gif:
        record_gif(model, game)
    return dict(seconds=round(seconds), cpu_seconds=round(cpu_seconds), scores=scores, curve=curve)


def train_beside_sb3(**job):
    rate_before = measure_sb3_rate()
    result = train_and_score(**job)
    return result | dict(sb3_rate=round((rate_before + measure_sb3_rate()) / 2))


def record_gif(model, game, n_frames=300):
    from PIL import Image

    env = AtariVecEnv(game, seed=0, screen_size=read_screen_size(model), env_kwargs=dict(render_mode="rgb_array"))
    observations, frames = env.reset(), []
    for _ in range(n_frames):
        observations = env.step(model.predict(observations, deterministic=True)[0])[0]
        frames.append(Image.fromarray(env.render()))
    path = ROOT / "docs" / "figures" / "pong.gif"
    frames[20].save(path, save_all=True, append_images=frames[21:], duration=50, loop=0)


def measure_sb3_rate():
    """Steps a second of SB3's DQN with the zoo's settings, once it trains. A shared machine's speed varies by the hour."""
    config = read_config("dqn", "atari") | dict(learning_starts=0, buffer_size=10_000)
    for name in ("env_wrapper", "frame_stack", "n_timesteps"):
        del config[name]
    model = DQN(env=VecFrameStack(make_atari_env(PONG, seed=0), 4), device="cpu", **config).learn(100)
    return steps_per_second(model, 2000)


def print_tables(games=tuple(GAMES), gif=False):
    rows = []
    for game in games:
        for recipe, steps, threads, seed in GAMES[game]:
            job = dict(game=game, recipe=recipe, steps=steps, threads=threads, seed=seed)
            result = measured("atari_cpu", partial(train_beside_sb3, gif=gif and seed == GAMES[game][0][-1]), **job)
            minutes = "{}:{:02}".format(*divmod(result["seconds"], 60))
            sb3_steps = round(result["seconds"] * result["sb3_rate"] / 1000) * 1000
            rows.append([game, seed, f"{steps:,}", threads, minutes, f"{np.mean(result['scores']):,.1f}", f"{sb3_steps:,}"])
    print_table(["Game", "Seed", "Steps", "Threads", "Minutes", "Score", "Steps of SB3's DQN in that time"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("games", nargs="*", default=list(GAMES))
    parser.add_argument("--gif", action="store_true")
    print_tables(**vars(parser.parse_args()))
