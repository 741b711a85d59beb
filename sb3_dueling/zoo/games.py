"""PettingZoo games in Gymnasium's registry, which is where the zoo looks up ``--env``."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import gymnasium as gym

from sb3_dueling import DuelingDoubleDQN, validation
from sb3_dueling.self_play import Opponent, OpponentEnv, SelfPlayEnv

if TYPE_CHECKING:
    from pettingzoo import AECEnv

ENTRY_POINT = f"{__name__}:make_game_env"
GAMES = {"PettingZoo/TicTacToe-v3": "classic/tictactoe-v3", "PettingZoo/ConnectFour-v3": "classic/connect_four-v3"}


def register_game(env_id: str, game: str | Callable[..., "AECEnv"]) -> None:
    """
    Register a game with Gymnasium. ``dueling_dqn`` trains on it by self-play, and evaluates in an ``OpponentEnv``.

    :param env_id: The name for ``--env``
    :param game: An id in PettingZoo's AEC registry, or a function that returns an ``AECEnv``
    """
    gym.register(env_id, ENTRY_POINT, kwargs=dict(game=game))


def is_game(env_id: str) -> bool:
    return gym.spec(env_id).entry_point == ENTRY_POINT


def make_game_env(
    game: str | Callable[..., "AECEnv"],
    self_play: bool = False,
    opponent: Opponent = "random",
    seat: int | None = None,
    n_opening_moves: int = 0,
    **game_kwargs: object,
) -> gym.Env:
    """
    Return an ``OpponentEnv``, which suits ``enjoy`` and every algorithm, or with ``self_play`` a ``SelfPlayEnv``.

    :param opponent: As for ``OpponentEnv``, or the path of a saved ``DuelingDoubleDQN``
    """
    try:
        import pettingzoo
    except ImportError as error:
        raise ImportError(f"The game {game} needs PettingZoo: install the extra `sb3-dueling[pettingzoo]`.") from error
    aec_env = pettingzoo.make("aec", game, **game_kwargs) if isinstance(game, str) else game(**game_kwargs)
    if self_play:
        return SelfPlayEnv(aec_env)
    if isinstance(opponent, str) and opponent != "random":
        if not Path(opponent).is_file():
            validation.raise_invalid_value("opponent", opponent, '"random" or the path of a saved model')
        opponent = DuelingDoubleDQN.load(opponent, device="cpu", seed=None)  # its saved seed would reseed the global RNGs
    return OpponentEnv(aec_env, opponent, seat, n_opening_moves)


def register_builtin_games() -> None:
    for env_id, game in GAMES.items():
        register_game(env_id, game)
