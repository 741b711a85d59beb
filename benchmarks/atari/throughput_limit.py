"""
The throughput limit: a minimal dueling double DQN whose replay buffer, prioritized sampling and update stay on the device.

Acting and the update are one CUDA graph each, so the host only uploads the latest frames and reads the actions.
It has the work of a real step (Nature network, bfloat16, 3-step returns), but no schedules, checks or logs.
"""

import copy
import time

import numpy as np
import torch as th
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AutoresetMode
from torch import nn

from benchmarks.atari.throughput import get_batch_settings, get_duration
from benchmarks.harness import seconds_per_call

STACK_SIZE = 4
N_STEPS = 3
GAMMA = 0.99
TAU = 0.005
EPSILON = 0.01


class QNetwork(nn.Module):
    def __init__(self, n_actions):
        super().__init__()
        convolutions = [nn.Conv2d(STACK_SIZE, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)]
        self.extractor = nn.Sequential(*(layer for convolution in convolutions for layer in (convolution, nn.ReLU())))
        self.value = nn.Sequential(nn.Linear(64 * 7 * 7, 512), nn.ReLU(), nn.Linear(512, 1))
        self.advantage = nn.Sequential(nn.Linear(64 * 7 * 7, 512), nn.ReLU(), nn.Linear(512, n_actions))

    def forward(self, stacks):
        # Graph capture does not support autocast's weight cache.
        with th.autocast(stacks.device.type, th.bfloat16, enabled=stacks.is_cuda, cache_enabled=False):
            images = (stacks / 255).contiguous(memory_format=th.channels_last)
            features = self.extractor(images).permute(0, 2, 3, 1).flatten(1)
            value = self.value(features).float()
            advantage = self.advantage(features).float()
        return value + advantage - advantage.mean(1, keepdim=True)


class DeviceTrainer:
    """The replay buffer is a ring of rows, one for each vector step, with a column for each env."""

    def __init__(self, n_envs, n_actions, batch_size, capacity, device):
        is_cuda = device == "cuda"
        self.n_envs = n_envs
        self.n_actions = n_actions
        self.row_count = capacity // n_envs
        self.online = QNetwork(n_actions).to(device, memory_format=th.channels_last)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.optimizer = th.optim.Adam(self.online.parameters(), 1e-4, fused=is_cuda, capturable=is_cuda)

        self.host_frames = th.zeros((n_envs, 84, 84), dtype=th.uint8, pin_memory=is_cuda)
        self.host_outcomes = th.zeros((2, n_envs), pin_memory=is_cuda)  # rewards and dones
        self.host_actions = th.zeros(n_envs, dtype=th.long, pin_memory=is_cuda)
        shape = (self.row_count, n_envs)
        with th.device(device):
            self.frames = th.zeros((*shape, 84, 84), dtype=th.uint8)
            self.episode_steps = th.zeros(shape, dtype=th.long)
            self.actions = th.zeros(shape, dtype=th.long)
            self.rewards = th.zeros(shape)
            self.dones = th.zeros(shape)
            self.priorities = th.zeros(shape)
            self.max_priority = th.ones(())
            self.row = th.zeros(1, dtype=th.long)
            self.env_indices = th.arange(n_envs)
            self.stack_offsets = th.arange(STACK_SIZE - 1, -1, -1)
            self.return_offsets = th.arange(N_STEPS)
            self.discounts = GAMMA**self.return_offsets
            self.strata = th.arange(batch_size, dtype=th.float64)

    def gather_stacks(self, rows, columns):
        offsets = th.minimum(self.stack_offsets, self.episode_steps[rows, columns][:, None])
        return self.frames[(rows[:, None] - offsets) % self.row_count, columns[:, None]]

    @th.no_grad()
    def store_and_act(self):
        device = self.frames.device
        rewards, dones = self.host_outcomes.to(device, non_blocking=True).split(1)
        self.rewards[self.row] = rewards
        self.dones[self.row] = dones
        episode_steps = (self.episode_steps[self.row] + 1) * (dones == 0)
        self.row.add_(1).remainder_(self.row_count)
        self.episode_steps[self.row] = episode_steps
        self.frames[self.row] = self.host_frames.to(device, non_blocking=True)[None]
        # A row can be sampled from when its return is complete until a frame of its stack is overwritten.
        self.priorities.index_fill_(0, (self.row + self.stack_offsets) % self.row_count, 0.0)
        self.priorities[(self.row - N_STEPS) % self.row_count] = self.max_priority.expand(1, self.n_envs)

        greedy_actions = self.online(self.gather_stacks(self.row.repeat(self.n_envs), self.env_indices)).argmax(1)
        is_random = th.rand(self.n_envs, device=device) < EPSILON
        actions = th.where(is_random, th.randint_like(greedy_actions, self.n_actions), greedy_actions)
        self.actions[self.row] = actions[None]
        self.host_actions.copy_(actions, non_blocking=True)

    def compute_td_errors(self, rows, columns):
        window = ((rows[:, None] + self.return_offsets) % self.row_count, columns[:, None])
        continues = (1 - self.dones[window]).cumprod(1)
        discounts = th.cat([th.ones_like(continues[:, :1]), continues[:, :-1]], 1) * self.discounts
        with th.no_grad():
            next_stacks = self.gather_stacks((rows + N_STEPS) % self.row_count, columns)
            next_values = self.target(next_stacks).gather(1, self.online(next_stacks).argmax(1, keepdim=True))[:, 0]
        targets = (self.rewards[window] * discounts).sum(1) + GAMMA**N_STEPS * continues[:, -1] * next_values
        return self.online(self.gather_stacks(rows, columns)).gather(1, self.actions[rows, columns][:, None])[:, 0] - targets

    def update(self):
        priorities = self.priorities.view(-1)
        cumulative = priorities.double().cumsum(0)
        # The margins keep the points off the zero priorities at both ends.
        points = (self.strata + th.rand_like(self.strata).clamp(1e-4, 1 - 1e-4)) * cumulative[-1] / len(self.strata)
        indices = th.searchsorted(cumulative, points)
        weights = priorities[indices].clamp(min=1e-6).rsqrt()
        errors = self.compute_td_errors(indices // self.n_envs, indices % self.n_envs)
        self.optimizer.zero_grad()
        (weights / weights.max() * errors.square()).mean().backward()
        nn.utils.clip_grad_norm_(self.online.parameters(), 10.0)
        self.optimizer.step()
        with th.no_grad():
            th._foreach_lerp_(list(self.target.parameters()), list(self.online.parameters()), TAU)
            new_priorities = (errors.abs() + 0.01).sqrt()
            priorities[indices] = new_priorities
            self.max_priority.copy_(th.maximum(self.max_priority, new_priorities.max()))


def capture_graph(function, device):
    """Return a function that replays the CUDA graph of ``function``, or ``function`` itself on a CPU."""
    if device == "cpu":
        return function
    stream = th.cuda.Stream()
    stream.wait_stream(th.cuda.current_stream())
    with th.cuda.stream(stream):
        for _ in range(3):  # cuDNN and the optimizer allocate in the first calls
            function()
    th.cuda.synchronize()
    graph = th.cuda.CUDAGraph()
    with th.cuda.graph(graph, stream=stream):
        function()
    return graph.replay


def measure_trainer(settings, options):
    n_envs = settings["n_envs"]
    env = AtariVectorEnv("pong", n_envs, stack_num=1, autoreset_mode=AutoresetMode.SAME_STEP)
    frames, _ = env.reset(seed=0)
    synchronize = th.get_device_module(options.device).synchronize
    start = time.perf_counter()
    capacity = settings.get("buffer_size", 2**18)
    trainer = DeviceTrainer(n_envs, int(env.single_action_space.n), settings["batch_size"], capacity, options.device)
    trainer.host_frames.numpy()[:] = frames[:, 0]
    for _ in range(N_STEPS + 1):  # an update needs a row with a priority
        trainer.store_and_act()
    store_and_act = capture_graph(trainer.store_and_act, options.device)
    update = capture_graph(trainer.update, options.device)
    warm_up_seconds = time.perf_counter() - start

    def run_step():
        store_and_act()
        synchronize()
        env.send(trainer.host_actions.numpy().copy())
        for _ in range(settings["gradient_steps"]):
            update()
        frames, rewards, terminated, truncated, _ = env.recv()
        trainer.host_frames.numpy()[:] = frames[:, 0]
        trainer.host_outcomes.numpy()[:] = np.stack([rewards, terminated | truncated])

    def run_update():
        update()
        synchronize()  # otherwise the host queues far more updates than fit into the measurement

    duration = get_duration(options)
    result = dict(
        n_envs=n_envs,
        batch_size=settings["batch_size"],
        gradient_steps=settings["gradient_steps"],
        steps_per_second=round(n_envs / seconds_per_call(run_step, duration, synchronize)),
        update_ms=round(seconds_per_call(run_update, duration / 6) * 1e3, 3),
        warm_up_seconds=round(warm_up_seconds, 1),
    )
    assert trainer.max_priority.isfinite(), "The TD errors are not finite."
    return result


def measure_throughput_limit(options):
    with th.backends.cudnn.flags(enabled=True, benchmark=True):
        yield measure_trainer(get_batch_settings(options), options)
