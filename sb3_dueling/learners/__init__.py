"""Gradient updates and action scores. A learner depends on the policy and a replay source, and not on the env."""

from sb3_dueling.learners.base import DivergenceError, InferenceBackend, Learner, StepResult, StepSettings
from sb3_dueling.learners.cache import LearnerCache
from sb3_dueling.learners.selection import LearnerOptions

__all__ = ["DivergenceError", "InferenceBackend", "Learner", "LearnerCache", "LearnerOptions", "StepResult", "StepSettings"]
