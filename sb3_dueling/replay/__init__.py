"""Prioritized n-step replay. This package does not depend on the networks."""

from sb3_dueling.replay.buffer import PrioritizedReplayBuffer, PrioritizedReplayBufferSamples

__all__ = ["PrioritizedReplayBuffer", "PrioritizedReplayBufferSamples"]
