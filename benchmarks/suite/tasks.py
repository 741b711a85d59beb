"""The task registry. Each budget is one that a user might choose, independent of any agent's results."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import gymnasium as gym

from . import adapters, controllers, pixels, streams, tabular
from .adapters import Bsuite
from .controllers import always, get_env_best_action

SEEDS = range(400, 405)  # for reports


@dataclass(frozen=True)
class Task:
    source: str
    make: Callable
    steps: int
    episodes: int  # of evaluation
    poor: float
    best: float
    basis: str  # where the poor and the best score come from
    best_policy: Callable | None = get_env_best_action
    poor_policy: Callable = controllers.random
    make_for_evaluation: Callable | None = None
    policy: str = "MlpPolicy"

    def normalize_score(self, score):
        return (score - self.poor) / (self.best - self.poor)


def make_gymnasium_task(name, *rest):
    return Task("Gymnasium", partial(gym.make, name), *rest)


def make_minigrid_task(name, steps, poor, best):
    make = partial(adapters.make_minigrid, f"MiniGrid-{name}-v0")
    return Task("MiniGrid", make, steps, 200, poor, best, "random, measured; shortest paths, measured", controllers.minigrid)


def make_bsuite_task(factory, *rest, **options):
    return Task("bsuite", partial(Bsuite, factory, **options), *rest)


def make_cartpole_task(source, make, unit=1):
    return Task(source, make, 50_000, 30, 22 * unit, 500 * unit, "random, measured; the time limit", controllers.cartpole)


def make_tabular_task(env_class, steps, episodes, poor, best, poor_name="random", poor_policy=controllers.random):
    basis = f"{poor_name}, exact; dynamic programming"
    return Task("ours", env_class, steps, episodes, poor, best, basis, poor_policy=poor_policy)


def make_stream_task(env_class, steps):
    make_evaluation_env = partial(env_class, steps)
    return Task(
        "ours",
        env_class,
        steps,
        3000 // env_class.LENGTH,
        0.5,
        1,
        "random; always right",
        make_for_evaluation=make_evaluation_env,
    )


TUNING = {
    "cartpole": make_cartpole_task("Gymnasium", partial(gym.make, "CartPole-v1")),
    "mountain-car": make_gymnasium_task(
        "MountainCar-v0", 100_000, 100, -200, -98, "random; dynamic programming on a grid, measured", controllers.mountain_car
    ),
    "acrobot": make_gymnasium_task("Acrobot-v1", 100_000, 50, -499, -100, "random, measured; Gymnasium's threshold", None),
    "lunar-lander": make_gymnasium_task(
        "LunarLander-v3",
        150_000,
        100,
        -180,
        240,
        "random, measured; Gymnasium's controller, measured",
        controllers.lunar_lander,
    ),
    "taxi": make_gymnasium_task(
        "Taxi-v4", 100_000, 300, -200, 7.93, "never picking up; dynamic programming", controllers.toy_text, always(0)
    ),
    "deep-sea": make_bsuite_task(
        "environments.deep_sea.DeepSea", 30_000, 1, -0.004, 0.99, "both exact", controllers.deep_sea, size=10, mapping_seed=42
    ),
    "door-key": make_minigrid_task("DoorKey-5x5", 50_000, 0.04, 0.964),
    "inventory": make_tabular_task(tabular.Inventory, 40_000, 100, 0, 27_920.52, "never ordering", always(0)),
    "cartpole-x1000": make_cartpole_task("ours", adapters.make_large_reward_cartpole, unit=1000),
    "cartpole-int32": make_cartpole_task("ours", adapters.make_integer_cartpole),
    "gamble": make_tabular_task(
        tabular.Gamble, 10_000, 1000, -2.025, 2.025, "going by the usual outcome", controllers.usual_outcome
    ),
    "three-choices": make_tabular_task(tabular.ThreeChoices, 10_000, 1, 1.75, 7),
    "ladder": make_tabular_task(tabular.Ladder, 10_000, 1, 0.5, 1, "cashing in", always(2)),
    "bridge": make_tabular_task(tabular.Bridge, 30_000, 1, 0.5, 50),
    "rows": make_stream_task(streams.Rows, 20_000),
    "unix-time": make_stream_task(streams.UnixTime, 10_000),
    "faulty-sensors": make_stream_task(streams.FaultySensors, 10_000),
    "late-rewards": make_stream_task(streams.LateRewards, 20_000),
}

# Defaults must not be tuned on these tasks.
HELD_OUT = {
    "frozen-lake": make_gymnasium_task(
        "FrozenLake-v1", 50_000, 1000, 0.014, 0.74, "random, measured; dynamic programming", controllers.toy_text
    ),
    "blackjack": Task(
        *("Gymnasium", adapters.make_blackjack, 50_000, 20_000, -0.395, -0.043),
        *("random, measured; the best rule, measured", controllers.blackjack),
    ),
    "lava-gap": make_minigrid_task("LavaGapS6", 50_000, 0.02, 0.948),
    "bandit-noise": make_bsuite_task(
        *("experiments.bandit_noise.bandit_noise.load", 10_000, 1, -0.5, 0, "random, exact; no regret", controllers.bandit),
        noise_scale=1.0,
        mapping_seed=0,
    ),
    "catch-scale": make_bsuite_task(
        *("experiments.catch_scale.catch_scale.load", 30_000, 1000, -1.6, 0, "random, exact; no regret", controllers.catch),
        reward_scale=0.001,
    ),
    "umbrella": make_bsuite_task(
        *("environments.umbrella_chain.UmbrellaChain", 30_000, 2000, -1, 0, "random, exact; no regret", controllers.umbrella),
        chain_length=10,
        n_distractor=20,
    ),
    # The bonus comes at step 3. At step 10 or later, the gamma of 0.99 that all four agents use would cancel it.
    "discounting-chain": make_bsuite_task(
        *("environments.discounting_chain.DiscountingChain", 30_000, 1, 1, 1.1, "no bonus; the bonus", always(1), always(0)),
        takes_seed=False,
        mapping_seed=1,
    ),
    "maintenance": make_tabular_task(tabular.Maintenance, 30_000, 100, -14_424.70, -5_254.72, "never servicing", always(0)),
    "sale": make_tabular_task(tabular.Sale, 30_000, 2000, 300_000, 373_999.38),
}

# Rewards and inputs of very different sizes. The peers have not been run on these, nor on the next group.
MAGNITUDES = {
    "large-penalty": replace(make_stream_task(streams.LargePenalty, 10_000), poor_policy=always(0)),
    "reward-outlier": replace(
        make_cartpole_task("ours", adapters.make_outlier_cartpole),
        steps=25_000,
        make_for_evaluation=partial(gym.make, "CartPole-v1"),
    ),
    "fall-penalty": replace(
        TUNING["cartpole"],
        make=partial(adapters.make_terminal_reward_env, "CartPole-v1", -300.0),
        steps=25_000,
        make_for_evaluation=TUNING["cartpole"].make,
    ),
    "goal-bonus": replace(
        TUNING["acrobot"],
        make=partial(adapters.make_terminal_reward_env, "Acrobot-v1", 1000.0),
        steps=30_000,
        make_for_evaluation=TUNING["acrobot"].make,
    ),
    "offset-feature": make_stream_task(streams.OffsetFeature, 5_000),
    "level-shift": make_stream_task(streams.LevelShift, 6_000),
    "magnitudes": make_stream_task(streams.Magnitudes, 5_000),
}

# These were selected before any agent had run on them, and must stay out of all tuning.
UNSEEN = {
    "slippery-cliff": Task(
        *("Gymnasium", partial(gym.make, "CliffWalkingSlippery-v1", max_episode_steps=200), 30_000, 300, -200, -64.3),
        *("never leaving the wall; dynamic programming, measured", controllers.toy_text, always(3)),
    ),
    "empty-random": make_minigrid_task("Empty-Random-6x6", 20_000, 0.24, 0.971),
    "dist-shift": make_minigrid_task("DistShift1", 40_000, 0.0, 0.954),
    "catch-noise": make_bsuite_task(
        *("experiments.catch_noise.catch_noise.load", 30_000, 1000, -1.6, 0, "random, exact; no regret", controllers.catch),
        noise_scale=1.0,
    ),
    "cartpole-scale": make_bsuite_task(
        *("experiments.cartpole_scale.cartpole_scale.load", 30_000, 20, 81_000, 1_001_000),
        *("random, measured; the time limit", None),
        reward_scale=1000.0,
    ),
    "deep-sea-stochastic": make_bsuite_task(
        *("environments.deep_sea.DeepSea", 20_000, 3000, 0.01, 0.39, "random, measured; the best path, measured"),
        controllers.deep_sea,
        size=8,
        deterministic=False,
        mapping_seed=42,
    ),
}

# For CnnPolicy. SB3's rejects images as small as MiniGrid's, so these are excluded from the comparison.
PIXELS = {
    "catch-pixels": Task("ours", pixels.Catch, 15_000, 500, -0.64, 1, "random, measured; always catching", policy="CnnPolicy"),
    "door-key-pixels": replace(
        TUNING["door-key"], make=partial(pixels.make_minigrid, "MiniGrid-DoorKey-5x5-v0"), policy="CnnPolicy"
    ),
}

# Harder variants, which only the ablation uses.
HARDER = {
    "deep-sea-14": make_bsuite_task(
        "environments.deep_sea.DeepSea", 15_000, 1, -0.004, 0.99, "both exact", controllers.deep_sea, size=14, mapping_seed=42
    )
}

TASKS = TUNING | HELD_OUT | MAGNITUDES | UNSEEN | PIXELS | HARDER
SPLITS = {
    "tuning": TUNING,
    "held-out": HELD_OUT,
    "all": TUNING | HELD_OUT,
    "magnitudes": MAGNITUDES,
    "unseen": UNSEEN,
    "pixels": PIXELS,
    "harder": HARDER,
}
