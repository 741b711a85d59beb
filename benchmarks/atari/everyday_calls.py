"""Short runs of a user's everyday calls, each with a check of its outcome."""

import subprocess
import traceback
from pathlib import Path

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from benchmarks.atari import gpu_recipe
from benchmarks.atari.speed import PONG
from sb3_dueling import DuelingDoubleDQN, ResumableCheckpointCallback, resume

# Relative to the largest Q-value. It allows for bfloat16 and TF32, which have 8 and 11 significant bits.
Q_VALUE_TOLERANCE = 0.05


class CustomExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, features_dim=8 * 4 * 4)
        self.convolution = th.nn.Conv2d(observation_space.shape[0], 8, kernel_size=8, stride=4)

    def forward(self, observations):
        return th.nn.functional.adaptive_avg_pool2d(self.convolution(observations).relu(), 4).flatten(1)


class StopAtTimestep(BaseCallback):
    def __init__(self, timestep):
        super().__init__()
        self.timestep = timestep

    def _on_step(self):
        return self.num_timesteps < self.timestep


def check_zoo_commands(options):
    n_envs = gpu_recipe.read_recipe(options)["n_envs"]
    steps = gpu_recipe.TINY_STEPS if options.tiny else 100 * n_envs
    # Short games, so that enjoy finishes one.
    overrides = dict(learning_starts=steps // 2, env_kwargs=dict(max_num_frames_per_episode=80 if options.tiny else 400))
    subprocess.run(gpu_recipe.build_train_command(PONG, steps, options, **overrides), check=True)
    (model_path,) = Path(options.directory).rglob("*.zip")
    model = DuelingDoubleDQN.load(model_path, device="cpu")
    assert model.num_timesteps >= steps, f"num_timesteps={model.num_timesteps}, expected {steps}"
    assert model.policy.optimizer.state, "The zoo saved a model without updates."
    yield dict(call="train", steps=model.num_timesteps)

    log_directory = Path(options.directory, "enjoy")
    arguments = ["--no-render", "-n", "25" if options.tiny else "250", "--reward-log", log_directory]
    subprocess.run(gpu_recipe.build_zoo_command("enjoy", PONG, options) + arguments, check=True)
    scores = load_results(log_directory)["r"].tolist()
    assert scores, "enjoy finished no game."
    yield dict(call="enjoy", scores=scores)


def check_api_calls(options):
    settings = gpu_recipe.read_recipe(options)
    if not options.tiny:
        settings |= dict(n_envs=8, batch_size=32, buffer_size=2000, learning_starts=200)
    steps = 3 * settings["learning_starts"]
    failed_names = []
    for check in (check_load_on_cpu, check_resume, check_custom_extractor):
        try:
            yield dict(call=check.__name__) | check(settings, steps, options)
        except Exception:  # the checks are independent, so one run reports all of their failures
            failed_names.append(check.__name__)
            yield dict(call=check.__name__, error=traceback.format_exc()[-2000:])
    assert not failed_names, f"Failed checks: {failed_names}"


def make_pong_model(settings, options):
    return gpu_recipe.make_model(DuelingDoubleDQN, gpu_recipe.make_env(PONG, settings), settings, options.device)


def check_load_on_cpu(settings, steps, options):
    model = make_pong_model(settings, options).learn(steps)
    model_path = Path(options.directory, "model.zip")
    model.save(model_path)
    loaded = DuelingDoubleDQN.load(model_path, device="cpu")
    observations = model.get_env().reset()
    expected = model.q_values(observations)
    error = float(np.abs(loaded.q_values(observations) - expected).max() / np.abs(expected).max())
    assert error < Q_VALUE_TOLERANCE, f"Q-values have a relative error of {error} after loading on the CPU."
    parameters = {name: tensor.cpu() for name, tensor in model.policy.state_dict().items()}
    th.testing.assert_close(loaded.policy.state_dict(), parameters, rtol=0, atol=0, check_stride=False)
    return dict(relative_error=error)


def check_resume(settings, steps, options):
    checkpoint_directory = Path(options.directory, "checkpoints")
    callbacks = [ResumableCheckpointCallback(steps, checkpoint_directory), StopAtTimestep(2 * steps // 3)]
    stopped = make_pong_model(settings, options).learn(steps, callback=callbacks)
    resumed = resume(checkpoint_directory, gpu_recipe.make_env(PONG, settings), device=options.device)
    assert stopped.num_timesteps < steps <= resumed.num_timesteps, f"{stopped.num_timesteps=}, {resumed.num_timesteps=}"
    assert resumed.replay_buffer.size() > stopped.replay_buffer.size(), "The replay buffer was not restored."
    assert resumed.device.type == options.device, f"{resumed.device=}"
    observations = resumed.get_env().reset()
    change = np.abs(resumed.q_values(observations) - stopped.q_values(observations)).max()
    assert 0 < change < np.inf, f"Q-values changed by {change} after resuming."
    return dict(stopped_at=stopped.num_timesteps, finished_at=resumed.num_timesteps)


def check_custom_extractor(settings, steps, options):
    settings = settings | dict(policy="CnnPolicy", policy_kwargs=dict(features_extractor_class=CustomExtractor))
    model = make_pong_model(settings, options)
    (extractor,) = (module for module in model.q_net.modules() if isinstance(module, CustomExtractor))
    initial_weight = extractor.convolution.weight.detach().clone()
    model.learn(steps)
    change = (extractor.convolution.weight - initial_weight).abs().max().item()
    assert 0 < change < np.inf, f"The extractor's weights changed by {change}."
    return dict(max_weight_change=change)
