"""The workloads of peers.py, and how each library runs them. Every library gets the same batch, updates and layers."""

import os
import resource
import time
from functools import partial
from importlib import import_module
from itertools import pairwise

import gymnasium as gym
import numpy as np

from benchmarks.harness import seconds_per_call
from benchmarks.suite.pixels import Catch


def make_tic_tac_toe():
    import pettingzoo

    from sb3_dueling.self_play import SelfPlayEnv

    return SelfPlayEnv(pettingzoo.make("aec", "classic/tictactoe-v3"))


def make_snake():
    from benchmarks.learning.boards import Snake

    return Snake()


SMALL = dict(env="CartPole-v1", net_arch=[64, 64], batch_size=32, train_freq=4, gradient_steps=1, steps=4096)
WIDE = dict(SMALL, net_arch=[256, 256])
WORKLOADS = {
    "CartPole, 64x64": SMALL,
    "CartPole, the zoo's settings": dict(WIDE, batch_size=64, train_freq=256, gradient_steps=128, steps=2048),
    "LunarLander, the zoo's settings": dict(WIDE, env="LunarLander-v3", batch_size=128, gradient_steps=4, steps=600),
    "MinAtar Breakout": dict(SMALL, env="MinAtar/Breakout-v1", net_arch=[128], extractor="grid", steps=2000),
    "16 envs": dict(SMALL, n_envs=16, train_freq=1, gradient_steps=4),
    "256 envs": dict(SMALL, n_envs=256, train_freq=1, gradient_steps=64, steps=8192),
    "Gymnasium's vectorised CartPole, 64 envs": dict(SMALL, n_envs=64, train_freq=1, gradient_steps=16, vectorized=True),
    "Discrete observations": dict(SMALL, env="FrozenLake8x8-v1"),
    "Dict observations": dict(SMALL, wrapper="dict"),
    "VecNormalize": dict(SMALL, normalize=True),
    "Action masks (SB3 ignores them)": dict(SMALL, wrapper="masks"),
    "Three action parts of five choices (125 actions for SB3)": dict(SMALL, wrapper="parts"),
    "40x40 images, `SmallCNN`": dict(SMALL, env=Catch, net_arch=[128], extractor="small", steps=600),
    "Custom extractor": dict(SMALL, extractor="custom", steps=2000),
    "A callback": dict(SMALL, callback=True),
    "32 quantiles (sb3-contrib's QR-DQN)": dict(SMALL, n_quantiles=32, steps=1000),
    "`history_length=8` (`VecFrameStack` for SB3)": dict(SMALL, history_length=8, steps=2048),
    "Self-play, tic-tac-toe": dict(SMALL, env=make_tic_tac_toe, wrapper="legal", steps=2048),
    "Snake on an 8x8 board": dict(SMALL, env=make_snake, net_arch=[128], extractor="grid", steps=2048),
}
WARM_UP_STEPS = 256
EPSILON = 0.05
TARGET_INTERVAL = 250
_trainers = {}


class DictObservationWrapper(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        half_space = gym.spaces.Box(-np.inf, np.inf, (2,))
        self.observation_space = gym.spaces.Dict(cart=half_space, pole=half_space)

    def observation(self, observation):
        return dict(cart=observation[:2], pole=observation[2:])


class AllActionsMaskWrapper(gym.Wrapper):
    def action_masks(self):
        return np.ones(2, bool)


class MultiDiscreteActionWrapper(gym.ActionWrapper):
    """SB3 does not support ``MultiDiscrete`` actions, so it gets a ``Discrete`` space of their combinations."""

    def __init__(self, env, library):
        super().__init__(env)
        self.action_space = gym.spaces.MultiDiscrete([5] * 3) if library == "ours" else gym.spaces.Discrete(5**3)

    def action(self, action):
        return int(action.sum()) % 2


class LegalActionWrapper(gym.Wrapper):
    """SB3's DQN cannot apply masks. Replace its illegal actions to match DuelingDoubleDQN's episode lengths."""

    def step(self, action):
        result = super().step(action if self.mask[action] else self.mask.argmax())
        self.mask = result[0]["action_mask"]
        return result

    def reset(self, **kwargs):
        result = super().reset(**kwargs)
        self.mask = result[0]["action_mask"]
        return result


def make_envs(spec, library="ours"):
    """SB3 does not support Gymnasium's vector envs, so it gets the same number of single envs."""
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

    if spec.get("vectorized") and library == "ours":
        from sb3_dueling.vec_envs import GymnasiumVecEnv

        return GymnasiumVecEnv(gym.make_vec(spec["env"], spec["n_envs"]))
    if spec.get("extractor") == "grid":
        import sb3_dueling.envs.minatar  # noqa: F401
    wrapper = dict(
        dict=DictObservationWrapper,
        masks=AllActionsMaskWrapper,
        legal=LegalActionWrapper,
        parts=partial(MultiDiscreteActionWrapper, library=library),
    ).get(spec.get("wrapper"))
    make_env = spec["env"] if callable(spec["env"]) else partial(gym.make, spec["env"])
    envs = make_vec_env(make_env, spec.get("n_envs", 1), seed=0, wrapper_class=wrapper)
    if "history_length" in spec and library != "ours":
        return VecFrameStack(envs, spec["history_length"])
    return VecNormalize(envs) if spec.get("normalize") else envs


def get_extractor_class(kind):
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from torch import nn

    from sb3_dueling.networks import GridCNN, SmallCNN

    class CustomExtractor(BaseFeaturesExtractor):
        def __init__(self, observation_space):
            super().__init__(observation_space, 64)
            self.layer = nn.Linear(observation_space.shape[0], 64)

        def forward(self, observations):
            return self.layer(observations).sin()

    return dict(grid=GridCNN, small=SmallCNN, custom=CustomExtractor)[kind]


def make_sb3_style_model(library, spec):
    settings = {name: spec[name] for name in ("batch_size", "train_freq", "gradient_steps")}
    settings |= dict(learning_rate=1e-3, buffer_size=100_000, learning_starts=100, seed=0, device="cpu")
    settings |= dict(
        exploration_initial_eps=EPSILON, exploration_final_eps=EPSILON, policy_kwargs=dict(net_arch=spec["net_arch"])
    )
    if "extractor" in spec:
        settings["policy_kwargs"]["features_extractor_class"] = get_extractor_class(spec["extractor"])
    if spec["env"] is make_snake:
        settings["policy_kwargs"]["features_extractor_kwargs"] = dict(channels_first=True)
    if "n_quantiles" in spec:
        settings["policy_kwargs"]["n_quantiles"] = spec["n_quantiles"]
    if library == "ours":  # the algorithm's features stay on, and the target is updated at each gradient step
        from sb3_dueling import DuelingDoubleDQN as algorithm

        # As in the peers, the learning rate is constant and all episodes use the same epsilon.
        settings |= dict(
            learning_rate_decay=False, exploration_per_episode=False, history_length=spec.get("history_length", 1)
        )
    else:
        module = import_module("sb3_contrib" if "n_quantiles" in spec else dict(SB3="stable_baselines3", SBX="sbx")[library])
        algorithm = module.QRDQN if "n_quantiles" in spec else module.DQN
        settings["target_update_interval"] = TARGET_INTERVAL
    envs = make_envs(spec, library)
    return algorithm(
        "MultiInputPolicy" if isinstance(envs.observation_space, gym.spaces.Dict) else "MlpPolicy", envs, **settings
    )


def make_tianshou_trainer(spec):
    from tianshou.algorithm.modelfree.dqn import DQN, DiscreteQLearningPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.data import Collector, PrioritizedVectorReplayBuffer
    from tianshou.env import DummyVectorEnv
    from tianshou.trainer import OffPolicyTrainerParams
    from tianshou.utils.net.common import Net

    env = gym.make(spec["env"])
    network = Net(
        state_shape=env.observation_space.shape,
        action_shape=int(env.action_space.n),
        hidden_sizes=spec["net_arch"],
        dueling_param=({}, {}),
    )
    policy = DiscreteQLearningPolicy(model=network, action_space=env.action_space, eps_training=EPSILON)
    algorithm = DQN(
        policy=policy, optim=AdamOptimizerFactory(lr=1e-3), n_step_return_horizon=3, target_update_freq=TARGET_INTERVAL
    )
    collector = Collector(
        algorithm,
        DummyVectorEnv([lambda: env]),
        PrioritizedVectorReplayBuffer(100_000, 1, alpha=0.6, beta=0.4),
        exploration_noise=True,
    )
    settings = dict(
        training_collector=collector,
        collection_step_num_env_steps=spec["train_freq"],
        update_step_num_gradient_steps_per_sample=spec["gradient_steps"] / spec["train_freq"],
        batch_size=spec["batch_size"],
    )
    return lambda steps: algorithm.run_training(
        OffPolicyTrainerParams(max_epochs=1, epoch_num_steps=steps, verbose=False, show_progress=False, **settings)
    )


def get_trainer(library, name):
    """Return a cached, warmed-up function that trains for a number of steps."""
    if (library, name) not in _trainers:
        if library == "Tianshou":
            train = make_tianshou_trainer(WORKLOADS[name])
        else:
            model = make_sb3_style_model(library, WORKLOADS[name])

            def train(steps):
                model.learn(steps, (lambda *_: True) if WORKLOADS[name].get("callback") else None, reset_num_timesteps=False)
                if library == "SBX":  # JAX dispatches asynchronously
                    import_module("jax").block_until_ready(model.policy.qf_state)

        train(WARM_UP_STEPS)
        _trainers[library, name] = train
    return _trainers[library, name]


def measure_steps_per_second(library, name, multiplier=1):
    train = get_trainer(library, name)
    steps = int(multiplier * WORKLOADS[name]["steps"])
    start = time.perf_counter()
    train(steps)
    return steps / (time.perf_counter() - start)


def measure_startup_memory(library):
    """Import, build and warm up. Return the peak memory in MB."""
    get_trainer(library, next(iter(WORKLOADS)))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure_throughput_limit(name):
    """
    Return steps per second for only env steps and matrix products: three forward passes, one backward, and acting.
    A custom extractor runs as many passes in PyTorch.
    """
    import torch as th

    spec = WORKLOADS[name]
    envs = make_envs(spec)
    rng = np.random.default_rng(0)
    envs.reset()
    choices = envs.action_space.nvec if spec.get("wrapper") == "parts" else envs.action_space.n
    extractor = get_extractor_class(spec["extractor"])(envs.observation_space) if "extractor" in spec else None
    n_features = extractor.features_dim if extractor else gym.spaces.flatdim(envs.observation_space)
    sizes = [n_features * spec.get("history_length", 1), *spec["net_arch"], np.sum(choices) + 1]
    products = []
    acting = []
    for index, (inputs, outputs) in enumerate(pairwise(sizes)):
        x, w, g = (
            th.rand(*shape) for shape in ((spec["batch_size"], inputs), (outputs, inputs), (spec["batch_size"], outputs))
        )
        products += [(x, w.T)] * 3 + [(g.T, x)] + [(g, w)] * bool(index or extractor)
        acting.append((x[: envs.num_envs], w.T))

    def time_products(pairs):
        """Return the duration of the products in torch or NumPy, whichever is faster."""
        arrays = [(left.numpy(), right.numpy()) for left, right in pairs]
        return min(
            seconds_per_call(lambda operands=operands: [left @ right for left, right in operands], 0.05)
            for operands in (pairs, arrays)
        )

    actions = iter(rng.integers(choices, size=(10**5, envs.num_envs, *np.shape(choices))))
    step = seconds_per_call(lambda: envs.step(next(actions)), 0.15) + time_products(acting)
    update = time_products(products)
    if extractor:
        observations = th.rand(spec["batch_size"], *envs.observation_space.shape)
        infer = th.no_grad()(extractor.forward)
        step += seconds_per_call(partial(infer, observations[: envs.num_envs]), 0.05)
        update += 2 * seconds_per_call(partial(infer, observations), 0.05)
        gradient = th.ones(spec["batch_size"], n_features)
        update += seconds_per_call(lambda: extractor(observations).backward(gradient), 0.05)
    return envs.num_envs / (step + update * spec["gradient_steps"] / spec["train_freq"])


def has_throughput_limit(name):
    """The limit models dense layers and random actions, so convolutions, quantiles and games with illegal moves have none."""
    spec = WORKLOADS[name]
    return spec.get("extractor", "custom") == "custom" and "n_quantiles" not in spec and spec["env"] is not make_tic_tac_toe


def measure_first_run(cache_directory):
    """Return the seconds of a first learn() call up to its first updates, with Numba's cache in ``cache_directory``."""
    os.environ["NUMBA_CACHE_DIR"] = cache_directory
    model = make_sb3_style_model("ours", SMALL)
    start = time.perf_counter()
    model.learn(WARM_UP_STEPS)
    return time.perf_counter() - start


def measure_predictions_per_second(library):
    model = make_sb3_style_model(library, SMALL)
    observation = np.zeros(4, np.float32)
    return 1 / seconds_per_call(lambda: model.predict(observation, deterministic=True))


def measure_offline_updates_per_second(library, n_steps=5000, n_updates=300):
    """Both libraries sample from ``n_steps`` transitions. DuelingDoubleDQN also computes the CQL penalty."""
    model = make_sb3_style_model(library, SMALL)
    rng = np.random.default_rng(0)
    if library == "SB3":
        model.learning_starts = n_steps
        model.learn(n_steps)
        return n_updates / seconds_per_call(lambda: model.train(n_updates, model.batch_size))
    dones = np.arange(n_steps) == n_steps - 1
    steps = dict(actions=rng.integers(2, size=n_steps), rewards=np.ones(n_steps), terminations=dones, truncations=dones)
    model.add_episodes(dict(observations=rng.normal(size=(n_steps + 1, 4)), **steps))
    return n_updates / seconds_per_call(lambda: model.learn_offline(n_updates))
