"""
Golden weights of short seeded runs, to verify a refactoring: `record` before the change, `check` after it.

Rounding differs between processors, so a record is valid only on the machine that made it.
"""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import sb3_dueling.envs.minatar  # noqa: F401
from benchmarks.speed.workloads import DictObservationWrapper, get_extractor_class
from sb3_dueling import DuelingDoubleDQN


class TaxiMasks(gym.Wrapper):
    def action_masks(self):
        return self.unwrapped.action_mask(self.unwrapped.s)


def wrap_as_image(env):
    space = gym.spaces.Box(0, 255, (36, 36, 1), np.uint8)
    return gym.wrappers.TransformObservation(env, lambda state: np.resize(128 + 40 * state, space.shape).astype("u1"), space)


def train_weights(
    task="CartPole-v1", n_envs=1, wrapper=None, normalize=False, policy="MlpPolicy", calls=(600,), reset=True, **settings
):
    env = make_vec_env(lambda: gym.make(task), n_envs, seed=0, wrapper_class=wrapper)
    model = DuelingDoubleDQN(policy, VecNormalize(env) if normalize else env, seed=0, device="cpu", **settings)
    for steps in calls:
        model.learn(steps, reset_num_timesteps=reset)
    return th.cat([tensor.flatten().float() for tensor in model.policy.state_dict().values()]).numpy()


RUNS = dict(
    defaults={},
    eager=dict(accelerate=False),
    four_envs=dict(task="Acrobot-v1", n_envs=4, train_freq=2, gradient_steps=2, loss="mse", advantage_learning=0.5),
    hard_updates=dict(target_update_interval=50, train_freq=(1, "episode"), gradient_steps=-1),
    two_calls=dict(calls=(300, 300)),
    continued=dict(calls=(300, 300), reset=False),
    discrete=dict(task="FrozenLake-v1", n_envs=2),
    masks=dict(task="Taxi-v4", wrapper=TaxiMasks),
    normalized=dict(normalize=True, n_envs=2),
    dict=dict(wrapper=DictObservationWrapper, policy="MultiInputPolicy"),
    board=dict(task="MinAtar/Breakout-v1", policy="GridPolicy", calls=(200,)),
    image=dict(wrapper=wrap_as_image, policy="CnnPolicy", calls=(100,), learning_starts=20),
    stock_buffer=dict(replay_buffer_class=ReplayBuffer),
    custom_extractor=dict(policy_kwargs=dict(features_extractor_class=get_extractor_class("custom"))),
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=("record", "check"))
    parser.add_argument("file", type=Path, help="an .npz file")
    args = parser.parse_args()
    th.set_num_threads(1)
    weights = {name: train_weights(**options) for name, options in RUNS.items()}
    if args.mode == "record":
        np.savez(args.file, **weights)
    else:
        differences = {name: np.abs(weights[name] - recorded).max() for name, recorded in np.load(args.file).items()}
        for name, difference in differences.items():
            print(f"{name}: {f'differs by up to {difference:.2g}' if difference else 'identical'}")
        raise SystemExit(int(any(differences.values())))
