"""
Kill a checkpointing run with SIGKILL at random moments, resume it each time, and check that it finishes its budget.

Checkpoints are so frequent that most kills interrupt a save. POSIX only.
"""

import argparse
import multiprocessing
import random
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import torch as th
from stable_baselines3.common.callbacks import ConvertCallback

from sb3_dueling import DuelingDoubleDQN, ResumableCheckpointCallback, resume
from sb3_dueling.serialization import snapshots

SAVE_FREQ = 16


def run_training(checkpoint_directory, total_steps, training_started):
    th.set_num_threads(1)
    env = gym.make("CartPole-v1")

    def signal_start(*_):
        if not training_started.is_set():
            training_started.set()
        return True

    if snapshots.list_checkpoints(checkpoint_directory):
        return resume(checkpoint_directory, env, signal_start)
    model = DuelingDoubleDQN("MlpPolicy", env, buffer_size=2000, learning_starts=32, seed=0, device="cpu")
    return model.learn(
        total_steps, [ResumableCheckpointCallback(SAVE_FREQ, checkpoint_directory, keep=1), ConvertCallback(signal_start)]
    )


def kill_and_resume(checkpoint_directory, n_kills, seed=0):
    """Return the finished model, and the number of kills that left a partial checkpoint."""
    context = multiprocessing.get_context("forkserver")
    rng = random.Random(seed)
    context.set_forkserver_preload(["sb3_dueling", "torch._dynamo"])  # otherwise each start would take seconds
    total_steps = 400 * n_kills
    steps_done = 0
    interrupted_saves = 0
    for _ in range(n_kills):
        training_started = context.Event()
        process = context.Process(target=run_training, args=(checkpoint_directory, total_steps, training_started))
        process.start()
        assert training_started.wait(120), "the run did not start or resume"
        while get_latest_checkpoint_steps(checkpoint_directory) <= steps_done + SAVE_FREQ:
            assert process.is_alive(), "the run crashed"
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.05))
        process.kill()
        process.join()
        interrupted_saves += any(checkpoint_directory.glob(".*partial"))
        steps_done = DuelingDoubleDQN.load(
            snapshots.find_latest_valid_checkpoint(checkpoint_directory) / snapshots.MODEL_FILENAME
        ).num_timesteps
    model = resume(
        checkpoint_directory, gym.make("CartPole-v1"), ResumableCheckpointCallback(total_steps, checkpoint_directory)
    )
    assert total_steps <= model.num_timesteps < total_steps + model.train_freq.frequency
    return model, interrupted_saves


def get_latest_checkpoint_steps(checkpoint_directory):
    return max((int(path.name.split("_")[2]) for path in snapshots.list_checkpoints(checkpoint_directory)), default=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    n_kills = parser.parse_args().kills
    with tempfile.TemporaryDirectory() as checkpoint_directory:
        model, interrupted_saves = kill_and_resume(Path(checkpoint_directory), n_kills)
    print(f"Resumed after each of {n_kills} kills, {interrupted_saves} during a save; ended at {model.num_timesteps} steps.")
