"""Self-play: tic-tac-toe against an exhaustive search, and Connect Four against three opponents."""

import math
import random
import time
from collections import Counter
from functools import partial

import numpy as np
import pettingzoo
import torch as th
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from benchmarks import figures
from benchmarks.harness import print_table
from benchmarks.records import measured
from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.self_play import OpponentEnv

SEEDS = range(400, 403)
TIC_TAC_TOE = "classic/tictactoe-v3"
CONNECT_FOUR = "classic/connect_four-v3"
TIMESTEPS = {TIC_TAC_TOE: 150_000, CONNECT_FOUR: 1_200_000}
GAME_COUNT = 1000  # per opponent, half in each seat

LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]
# The cells of the player to move and of the other player. Only an edge avoids a loss.
EXAMPLE_POSITION = frozenset({4}), frozenset({0, 8})

# A Connect Four bitboard has seven bits per column, from the bottom up. The seventh separates the columns.
CELL_BITS = np.array([[1 << (7 * column + 5 - row) for column in range(7)] for row in range(6)])
COLUMN_BITS = CELL_BITS.sum(0).tolist()
BOTTOM_BITS = int(CELL_BITS[-1].sum())


def train(game, seed, timesteps):
    """Return the last model, and the CPU seconds of its training."""
    model = DuelingDoubleDQN("MultiInputPolicy", pettingzoo.make("aec", game), seed=seed, device="cpu")
    cpu_start = time.process_time()
    model.learn(timesteps)
    return model, dict(cpu_seconds=round(time.process_time() - cpu_start))


def make_tic_tac_toe_observation(own, other):
    planes = np.array([[cell in own, cell in other] for cell in range(9)], np.int8)
    return dict(observation=planes.reshape(3, 3, 2), action_mask=1 - planes.max(1))


def count_outcomes(model, is_model_turn, own=frozenset(), other=frozenset()):
    """Count the model's outcomes over every sequence of its opponent's moves. ``own`` belongs to the player to move."""
    if any(other.issuperset(line) for line in LINES):
        return Counter(["losses" if is_model_turn else "wins"])
    cells = set(range(9)) - own - other
    if not cells:
        return Counter(["draws"])
    if is_model_turn:
        cells = [int(model.predict(make_tic_tac_toe_observation(own, other), deterministic=True)[0])]
    return sum((count_outcomes(model, not is_model_turn, other, own | {cell}) for cell in cells), Counter())


def measure_tic_tac_toe(**job):
    model, durations = train(**job)
    return dict(
        **durations,
        outcomes=[count_outcomes(model, is_first) for is_first in (True, False)],
        q_values=model.q_values(make_tic_tac_toe_observation(*EXAMPLE_POSITION)).astype(float).round(3).tolist(),
    )


def has_four(stones):
    for shift in (1, 6, 7, 8):
        pairs = stones & (stones >> shift)
        if pairs & (pairs >> 2 * shift):
            return True
    return False


def list_moves(own, other):
    """Return the bit of each column's next stone, or 0 if the column is full."""
    next_cells = (own | other) + BOTTOM_BITS
    return [next_cells & column for column in COLUMN_BITS]


def score_by_lookahead(own, other, move):
    """Prefer a move that wins, and then one that blocks an immediate win."""
    return 2 * has_four(own | move) + has_four(other | move)


def score_by_negamax(own, other, move, depth, alpha=-math.inf, beta=math.inf):
    """Return the value of ``move``, searched to ``depth`` plies with alpha-beta pruning. Earlier wins score higher."""
    if has_four(own | move):
        return depth
    replies = list(filter(None, list_moves(own | move, other))) if depth > 1 else []
    if not replies:
        return 0
    for reply in replies:
        beta = min(beta, -score_by_negamax(other, own | move, reply, depth - 1, -beta, -alpha))
        if beta <= alpha:
            break
    return beta


def select_best_move(score_move, rng, observation):
    """Break ties at random."""
    own, other = (int((CELL_BITS * observation["observation"][..., plane]).sum()) for plane in range(2))
    scores = {column: score_move(own, other, move) for column, move in enumerate(list_moves(own, other)) if move}
    return rng.choice([column for column, score in scores.items() if score == max(scores.values())])


OPPONENTS = {
    "Random": lambda own, other, move: 0,
    "One-step lookahead": score_by_lookahead,
    "Negamax, depth 4": partial(score_by_negamax, depth=4),
}


def play_opponents(model, game_count=GAME_COUNT):
    """Return the numbers of wins, draws and losses against each opponent."""
    outcomes = {}
    for name, score_move in OPPONENTS.items():
        env = OpponentEnv(pettingzoo.make("aec", CONNECT_FOUR), partial(select_best_move, score_move, random.Random(0)))
        returns, _ = evaluate_policy(model, Monitor(env), game_count, return_episode_rewards=True)
        outcomes[name] = [returns.count(value) for value in (1, 0, -1)]
    return outcomes


def measure_connect_four(**job):
    model, durations = train(**job)
    return dict(**durations, outcomes=play_opponents(model))


def load_results(game):
    measure = measure_tic_tac_toe if game == TIC_TAC_TOE else measure_connect_four
    return [measured("self_play", measure, game=game, seed=seed, timesteps=TIMESTEPS[game]) for seed in SEEDS]


def print_tables():
    def print_game_table(title, results, rows):
        time_row = ["CPU seconds of training", *(result["cpu_seconds"] for result in results)]
        print_table([title, *(f"Seed {seed}" for seed in SEEDS)], [*rows, time_row])

    results = load_results(TIC_TAC_TOE)
    rows = []
    for seat, name in enumerate(("Moving first", "Moving second")):
        outcomes = [Counter(result["outcomes"][seat]) for result in results]
        rows.append([name, *(f"{counts['losses']} of {counts.total()}" for counts in outcomes)])
    print_game_table("Tic-tac-toe: games lost", results, rows)

    results = load_results(CONNECT_FOUR)
    rows = [[name, *(f"{result['outcomes'][name][0] / GAME_COUNT:.1%}" for result in results)] for name in OPPONENTS]
    print_game_table("Connect Four: games won", results, rows)


def draw():
    figure, ((board_ax, bar_ax),) = figures.create_figure(columns=2)
    own, other = EXAMPLE_POSITION
    q_values = np.array(load_results(TIC_TAC_TOE)[0]["q_values"])
    q_values[list(own | other)] = np.nan
    board_ax.pcolormesh(q_values.reshape(3, 3), cmap="RdBu", vmin=-1.6, vmax=1.6, edgecolors="black")
    for cell, value in enumerate(q_values):
        mark = "O" if cell in own else "X" if cell in other else ""
        board_ax.text(
            cell % 3 + 0.5, cell // 3 + 0.5, mark or f"{value:.2f}", ha="center", va="center", size=28 if mark else 13
        )
    board_ax.set(title="Tic-tac-toe: Q-values of O", aspect="equal")
    board_ax.set_axis_off()

    counts = np.sum([[result["outcomes"][name] for name in OPPONENTS] for result in load_results(CONNECT_FOUR)], 0)
    percentages = 100 * counts / counts.sum(1, keepdims=True)
    colors = dict(Won=figures.COLORS[0], Drawn="lightgray", Lost=figures.COLORS[1])
    for index, (label, color) in enumerate(colors.items()):
        bar_ax.barh(list(OPPONENTS), percentages[:, index], left=percentages[:, :index].sum(1), color=color, label=label)
    bar_ax.set(title="Connect Four", xlabel="% of games", xlim=(0, 100), ylim=(3.1, -0.6))
    bar_ax.legend(ncols=3, loc="lower center", frameon=False, columnspacing=0.8, handlelength=1)
    bar_ax.grid(False)
    figures.save(figure, "self_play")


if __name__ == "__main__":
    th.set_num_threads(1)
    print_tables()
    draw()
