"""Trains the GPU recipe with the zoo's command: its seconds, its learning curve and the last model's scores."""

import csv
import signal
import subprocess
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.atari import gpu_recipe
from sb3_dueling import DuelingDoubleDQN

CURVE_POINT_COUNT = 10
EVALUATION_GAME_COUNT = 64
EVALUATION_EPSILON = 0.001
EVALUATION_SEED_OFFSET = 1_000_000
SAVE_AND_LOAD_SECONDS = 30


def measure_scores(options):
    settings = gpu_recipe.read_recipe(options)
    steps = gpu_recipe.TINY_STEPS if options.tiny else options.steps
    start = time.time()
    timeout = options.deadline - start - options.evaluation_timeout - SAVE_AND_LOAD_SECONDS
    assert timeout > 0, f"The training timeout is {timeout:.0f} s: raise --total-timeout or lower --evaluation-timeout."
    run_training(gpu_recipe.build_train_command(options.game, steps, options), timeout)
    seconds = time.time() - start
    (model_path,) = Path(options.directory).rglob("*.zip")
    model = DuelingDoubleDQN.load(model_path, device=options.device)
    yield dict(
        game=options.game,
        seed=options.seed,
        steps=model.num_timesteps,
        command_seconds=round(seconds, 1),
        curve=read_learning_curve(model_path.parent, gpu_recipe.get_env_arguments(settings).get("frame_skip", 4)),
        settings=settings,
    )

    settings = settings | dict(n_envs=2 if options.tiny else EVALUATION_GAME_COUNT)
    # Unclipped rewards give the score of an unfinished game. They do not change the observations.
    env = gpu_recipe.make_env(options.game, settings, options.seed + EVALUATION_SEED_OFFSET, clip_reward=False)
    with closing(env):
        yield play_first_games(model, env, options.evaluation_timeout)
    assert model.num_timesteps >= steps, f"Training reached its timeout after {model.num_timesteps} of {steps} steps."


def run_training(command, timeout):
    """At the timeout, interrupt the zoo, which then saves the model, so that the run can still be scored."""
    # A shell's background job ignores SIGINT, and the zoo would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(command)
    try:
        process.wait(timeout)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
    assert process.wait() == 0, f"The zoo exited with code {process.returncode}."


def read_learning_curve(monitor_directory, frame_skip):
    """Return the mean score of the training games that ended in each tenth of the run. Seconds start at env creation."""
    paths = list(monitor_directory.glob("*.monitor.csv"))
    games = []
    for path in paths:
        frame_count = 0
        for row in csv.DictReader(path.read_text().splitlines()[1:]):
            frame_count += int(row["l"])
            # Envs step together, so one env's frames give the total, which includes the unfinished games of the others.
            games.append((float(row["t"]), frame_count * len(paths) // frame_skip, float(row["r"])))
    if not games:
        return []
    seconds, steps, scores = np.array(games).T
    bins = np.ceil(steps / steps.max() * CURVE_POINT_COUNT)
    return [
        dict(seconds=round(seconds[mask].max(), 1), steps=int(steps[mask].max()), mean_score=round(scores[mask].mean(), 1))
        for mask in (bins == index for index in np.unique(bins))
    ]


def play_first_games(model, env, timeout):
    """Score each env's first game, since later ones would favour short games. An unfinished game has its score so far."""
    generator = np.random.default_rng(0)
    scores = np.zeros(env.num_envs)
    is_running = np.ones(env.num_envs, dtype=bool)
    observations = env.reset()
    deadline = time.time() + timeout
    step_count = 0
    while is_running.any() and time.time() < deadline:
        greedy_actions, _ = model.predict(observations, deterministic=True)
        random_actions = generator.integers(env.action_space.n, size=env.num_envs)
        is_random = generator.random(env.num_envs) < EVALUATION_EPSILON
        observations, rewards, _, infos = env.step(np.where(is_random, random_actions, greedy_actions))
        scores += rewards * is_running
        is_running &= ["episode" not in info for info in infos]
        step_count += 1
    return dict(
        mean_score=round(scores.mean(), 1),
        unfinished_count=int(is_running.sum()),
        max_game_steps=step_count,
        scores=scores.tolist(),
    )
