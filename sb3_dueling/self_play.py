"""Two-player, turn-based, zero-sum PettingZoo games as Gymnasium envs: for self-play, or against a fixed opponent."""

import inspect
import math
import sys
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.core import RenderFrame
from stable_baselines3.common.type_aliases import PolicyPredictor
from stable_baselines3.common.vec_env import VecEnv

from sb3_dueling import masks, validation
from sb3_dueling.actions import ActionEncoding
from sb3_dueling.replay.columns import TURN_PASSED

if TYPE_CHECKING:
    from pettingzoo import AECEnv

MAX_RESET_ATTEMPTS = 100
type Observation = int | np.ndarray | tuple[Observation, ...] | dict[str, Observation]
type Action = int | np.integer | np.ndarray
type Info = dict[str, Any]  # as in Gymnasium: the game chooses the values
type StepResult = tuple[Observation, float, bool, bool, Info]
type Opponent = str | PolicyPredictor | Callable[[Observation], Action]


def wrap_aec_env[Env](env: Env) -> "Env | SelfPlayEnv":
    """Return a ``SelfPlayEnv`` for a PettingZoo env, and any other env unchanged."""
    is_game = _is_pettingzoo_env(env, "AECEnv") or _is_pettingzoo_env(env, "ParallelEnv")
    # A wrapper that inherits from both classes has its own conversion to Gymnasium's API.
    return SelfPlayEnv(cast("AECEnv", env)) if is_game and not isinstance(env, gym.Env) else env


def is_self_play(env: VecEnv | None) -> bool:
    return env is not None and masks.has_env_attribute(env, "is_self_play")


def _is_pettingzoo_env(env: object, class_name: str) -> bool:
    """PettingZoo is optional, and an instance of its classes can exist only after it has been imported."""
    return isinstance(env, getattr(sys.modules.get("pettingzoo"), class_name, ()))


def _check_game(game: "AECEnv") -> None:
    if _is_pettingzoo_env(game, "ParallelEnv"):
        raise ValueError(
            f"{game} is a ParallelEnv, whose players act simultaneously, but self-play needs a turn-based AECEnv. "
            "To train a shared policy on it, convert it to a vector env with SuperSuit."
        )
    if not _is_pettingzoo_env(game, "AECEnv"):
        validation.raise_invalid_value("aec_env", game, "an instance of pettingzoo.AECEnv")
    players = getattr(game, "possible_agents", [])
    if len(players) != 2:
        raise ValueError(f"{game} has `possible_agents={players}`, but self-play needs exactly two players.")
    if getattr(game, "metadata", {}).get("is_parallelizable"):
        raise ValueError(
            f"{game} has metadata['is_parallelizable']=True, so its players act simultaneously, but self-play needs a "
            "turn-based game. If each player observes the other's last move, set it to False."
        )
    for name in ("observation_space", "action_space"):
        first_space, second_space = map(getattr(game, name), players)
        if first_space != second_space:
            raise ValueError(
                f"The {name} of {game} is {first_space} for {players[0]!r} and {second_space} for {players[1]!r}. "
                "One network plays both seats, so they must be equal."
            )


def _strip_validation_wrappers(game: "AECEnv") -> "AECEnv":
    """These wrappers do not affect a legal move, but their attribute forwarding can double the time of a step."""
    from pettingzoo.utils import wrappers

    validation_wrappers = wrappers.OrderEnforcingWrapper, wrappers.AssertOutOfBoundsWrapper, wrappers.TerminateIllegalWrapper
    while type(game) in validation_wrappers:
        game = game.env  # type: ignore[attr-defined]
    return game


class _GameEnv(gym.Env):
    """Plays single moves, and holds the observation, the info and the mask of the player to move."""

    def __init__(self, aec_env: "AECEnv") -> None:
        _check_game(aec_env)
        self.aec_env = aec_env
        self._game = _strip_validation_wrappers(aec_env)
        self._players = tuple(aec_env.possible_agents)
        self.observation_space = aec_env.observation_space(self._players[0])
        self.action_space = aec_env.action_space(self._players[0])
        self.metadata = {"render_modes": [], **getattr(aec_env, "metadata", {})}
        self.render_mode = getattr(aec_env, "render_mode", None)
        self._actions = ActionEncoding(self.action_space)
        self._choices = range(self._actions.part_starts[0], self._actions.part_starts[0] + self._actions.n_choices)
        self._player = self._players[0]
        self._is_running = False

    def _start_game(self, seed: int | None, options: Info | None) -> None:
        # A checkpoint saves `np_random`, but not the game's own generator, so that one is seeded in each episode.
        self.aec_env.reset(seed=int(self.np_random.integers(2**31)) if seed is None else seed, options=options)
        self._is_running = True
        self._terminated = False
        self._truncated = False
        self._observe(self._game.agent_selection)

    def _observe(self, player: Hashable) -> None:
        self._player = player
        self._observation = self._game.observe(player)
        self._info = dict(self._game.infos[player])
        self._mask: np.ndarray | None = None
        for container in (self._observation, self._info):
            if (key := masks.find_mask_key(container)) and container[key] is not None:
                self._mask = np.ravel(masks.concatenate_parts(container[key]))
                break

    def _is_legal(self, action: Action) -> bool:
        if self._actions.is_discrete and isinstance(action, int | np.integer):  # much faster than the general case
            return int(action) in self._choices and (self._mask is None or bool(self._mask[action - self._choices.start]))
        if not self.action_space.contains(action):
            return False
        return self._mask is None or bool(
            self._mask[np.ravel(action) - self._actions.part_starts + self._actions.part_offsets].all()
        )

    def _play_move(self, action: Action) -> float:
        """Return the reward of the player who moved."""
        if not self._is_running:
            raise gym.error.ResetNeeded("No game is running: call reset() before step().")
        game = self._game
        player = self._player
        action = action[()] if isinstance(action, np.ndarray) else action  # predict() returns a scalar as a 0-d array
        is_legal = self._is_legal(action)
        (game if is_legal else self.aec_env).step(action)
        rewards = game.rewards
        reward = float(rewards[player])
        other_reward = float(rewards[self._players[player == self._players[0]]])
        # PettingZoo penalizes an illegal move without rewarding the other player.
        if is_legal and not math.isclose(reward, -other_reward, rel_tol=1e-5, abs_tol=1e-8):
            raise ValueError(
                f"A move of {player!r} in {self.aec_env} gave `rewards={rewards}`, which do not sum to zero. "
                "Self-play needs a zero-sum game: in each step, give one player the negative of the other's reward."
            )
        self._terminated = any(game.terminations.values())
        self._truncated = not self._terminated and any(game.truncations.values())
        if self._terminated or self._truncated:
            self._end_game()
        self._observe(game.agent_selection)
        return reward

    def _end_game(self) -> None:
        self._is_running = False
        # Undo AECEnv._deads_step_first(): a truncated game is bootstrapped from the player who would have moved next.
        base_game = self._game.unwrapped
        if (next_player := vars(base_game).pop("_skip_agent_selection", None)) is not None:
            base_game.agent_selection = next_player

    def render(self) -> RenderFrame | list[RenderFrame] | None:
        return self.aec_env.render()  # type: ignore[return-value]

    def close(self) -> None:
        self.aec_env.close()


class SelfPlayEnv(_GameEnv):
    """
    A game in which the agent plays both seats. ``DuelingDoubleDQN`` applies it to a PettingZoo env that is passed as ``env``.

    A step returns the observation of the player to move next, and the reward of the player who moved.
    ``info["turn_passed"]`` tells whether they differ, in which case the TD target negates the next state's value.

    :param aec_env: A two-player, turn-based, zero-sum ``pettingzoo.AECEnv``
    """

    is_self_play = True  # a model reads this through any wrappers, to select the defaults for games

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Observation, Info]:
        super().reset(seed=seed)
        self._start_game(seed, options)
        # Gymnasium's vector envs return this info from step().
        return self._observation, self._info | {TURN_PASSED: False}

    def step(self, action: Action) -> StepResult:
        player = self._player
        reward = self._play_move(action)
        self._info[TURN_PASSED] = bool(self._player != player)
        return self._observation, reward, self._terminated, self._truncated, self._info


class OpponentEnv(_GameEnv):
    """
    A game against a fixed opponent, as a single-agent env. A step includes the opponent's replies and their rewards.

    The info has the agent's ``seat``. At the end of a game, ``is_success`` tells whether the agent's return is positive.

    :param aec_env: A two-player, turn-based, zero-sum ``pettingzoo.AECEnv``
    :param opponent: ``"random"``; a model or a policy, which plays deterministically; or a function from an observation
        to an action
    :param seat: The agent's index in ``aec_env.possible_agents``. With None, the seats alternate from game to game.
    :param n_opening_moves: Number of random moves that start each game, so that deterministic players do not repeat one game
    """

    def __init__(
        self, aec_env: "AECEnv", opponent: Opponent = "random", seat: int | None = None, n_opening_moves: int = 0
    ) -> None:
        super().__init__(aec_env)
        if not (hasattr(opponent, "predict") or callable(opponent) or (isinstance(opponent, str) and opponent == "random")):
            validation.raise_invalid_value("opponent", opponent, '"random", a model, or a function of the observation')
        self.opponent = opponent
        self.seat = validation.make_optional_check(validation.make_integer_check(0, 1))("seat", seat)
        self.n_opening_moves = validation.make_integer_check(0)("n_opening_moves", n_opening_moves)
        self._next_seat = 0

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Observation, Info]:
        super().reset(seed=seed)
        if seed is not None:  # a VecEnv has consecutive seeds, so half of its envs start in each seat
            self._next_seat = seed % 2
        self._current_seat = self._next_seat if self.seat is None else self.seat
        self._next_seat = 1 - self._current_seat
        self._agent = self._players[self._current_seat]
        self._opponent_takes_masks = hasattr(self.opponent, "predict") and (
            "action_masks" in inspect.signature(self.opponent.predict).parameters
        )
        for attempt in range(MAX_RESET_ATTEMPTS):
            self._start_game(None if attempt else seed, options)
            self._opponent_state: tuple[np.ndarray, ...] | None = None
            self._play_opening()
            self._return = 0.0
            self._pending_reward = self._play_replies()  # reset() cannot return a reward, so the first step does
            if self._is_running:
                return self._observation, self._info | dict(seat=self._current_seat)
        raise ValueError(
            f"{MAX_RESET_ATTEMPTS} games of {self.aec_env} in a row ended before the first move of {self._agent!r}, "
            f"with `n_opening_moves={self.n_opening_moves}`."
        )

    def step(self, action: Action) -> StepResult:
        reward = self._play_move(action) + self._play_replies() + self._pending_reward
        self._pending_reward = 0.0
        self._return += reward
        if not self._is_running:
            self._observe(self._agent)
            self._info["is_success"] = self._return > 0
        return self._observation, reward, self._terminated, self._truncated, self._info | dict(seat=self._current_seat)

    def _play_opening(self) -> None:
        for _ in range(self.n_opening_moves):
            if self._is_running:
                self._play_move(self._sample_legal_action())

    def _play_replies(self) -> float:
        """Play until it is the agent's turn or the game has ended, and return the agent's reward for those moves."""
        reward = 0.0
        while self._is_running and self._player != self._agent:
            action = self._select_opponent_action()
            if not self._is_legal(action):  # a forfeit would inflate the agent's score
                raise ValueError(
                    f"`opponent` returned the illegal action {action!r}, with the action space {self.action_space} "
                    f"and the mask {self._mask}."
                )
            reward -= self._play_move(action)
        return reward

    def _select_opponent_action(self) -> Action:
        if isinstance(self.opponent, str):
            return self._sample_legal_action()
        if not hasattr(self.opponent, "predict"):
            return self.opponent(self._observation)
        action, self._opponent_state = cast(PolicyPredictor, self.opponent).predict(
            self._observation,
            state=self._opponent_state,
            episode_start=np.array([self._opponent_state is None]),
            deterministic=True,
            **dict(action_masks=self._mask) if self._opponent_takes_masks else {},
        )
        return action

    def _sample_legal_action(self) -> Action:
        actions = self._actions
        legal = None if self._mask is None else actions.to_output_masks(masks.validate_masks(self._mask, 1, actions))
        return actions.to_env(actions.select_greedy_actions(self.np_random.random((1, actions.n_outputs)), legal))[0]
