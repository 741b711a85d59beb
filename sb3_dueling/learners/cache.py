"""Caches the learner of a policy, and replaces it when the policy changes."""

from collections.abc import Iterator
from contextlib import contextmanager

from sb3_dueling.learners.base import InferenceBackend, Learner
from sb3_dueling.learners.selection import LearnerOptions, select_inference_backend, select_learner
from sb3_dueling.policies import DuelingDQNPolicy, overrides_predict


class LearnerCache:
    """It has no persistent state, so a copy starts empty."""

    def __init__(self, options: LearnerOptions) -> None:
        self.learner: Learner | None = None
        self.policy_overrides_predict = False
        self._options = options
        self._policy: DuelingDQNPolicy | None = None
        self._inference_backend: InferenceBackend | None = None
        self._description = ""
        self._skips_guards = False

    def __reduce__(self) -> tuple:
        return LearnerCache, (self._options,)

    def configure(self, options: LearnerOptions) -> None:
        if options != self._options:
            self._options = options
            self._policy = None

    @contextmanager
    def disable_guards(self, policy: DuelingDQNPolicy) -> Iterator[None]:
        """For a block in which no user code runs, so that the policy cannot change."""
        self.get_learner(policy)
        self._skips_guards = True
        try:
            yield
        finally:
            self._skips_guards = False

    def get_learner(self, policy: DuelingDQNPolicy) -> Learner:
        """Return the cached learner if its guards hold, and else select a new one."""
        if self.learner and policy is self._policy and (self._skips_guards or self.learner.is_current()):
            return self.learner
        if self.learner:
            self.learner.finish_updates()
        self.learner, reason = select_learner(self._bind_policy(policy), self._options)
        description = f"Learner: {self.learner.name}, because {reason}"
        if self._options.verbose >= 1 and description != self._description:
            print(description)
        self._description = description
        return self.learner

    def get_cached_learner(self, policy: DuelingDQNPolicy) -> Learner:
        """Like ``get_learner``, but check only the online parameters' ``data_ptr`` values, which suffices for acting."""
        if self.learner and policy is self._policy and (self._skips_guards or self.learner.has_unchanged_addresses()):
            return self.learner
        return self.get_learner(policy)

    def get_inference_backend(self, policy: DuelingDQNPolicy) -> InferenceBackend:
        """Return the learner if there is one, and else a backend that is faster to set up."""
        if self.learner:
            return self.get_learner(policy)
        if not (self._inference_backend and policy is self._policy and self._inference_backend.is_current()):
            self._inference_backend = select_inference_backend(self._bind_policy(policy), self._options)
        return self._inference_backend

    def rebind_parameters(self) -> None:
        """Call it after the policy or its optimizer has loaded a state."""
        self._skips_guards = False
        if self.learner:
            self.learner.rebind_optimizer_state()

    def _bind_policy(self, policy: DuelingDQNPolicy) -> DuelingDQNPolicy:
        self._policy = policy
        policy = getattr(policy, "_orig_mod", policy)  # torch.compile wraps it
        self.policy_overrides_predict = overrides_predict(policy)
        return policy
