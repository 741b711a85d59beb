"""Dueling double DQN with prioritized replay and n-step returns, for Stable-Baselines3."""

from sb3_dueling import nesting
from sb3_dueling.dqn import DuelingDoubleDQN
from sb3_dueling.learners import DivergenceError
from sb3_dueling.policies import CnnPolicy, GridPolicy, ImpalaCnnPolicy, MlpPolicy, MultiInputPolicy, NatureCnnPolicy
from sb3_dueling.replay import PrioritizedReplayBuffer
from sb3_dueling.serialization.checkpoint import ResumableCheckpointCallback, resume

nesting.install()

__all__ = [
    "CnnPolicy",
    "DivergenceError",
    "DuelingDoubleDQN",
    "GridPolicy",
    "ImpalaCnnPolicy",
    "MlpPolicy",
    "MultiInputPolicy",
    "NatureCnnPolicy",
    "PrioritizedReplayBuffer",
    "ResumableCheckpointCallback",
    "resume",
]
