"""Random sequences of operations on the buffer, against a list-based reference implementation."""

import pickle

import numpy as np
import pytest
from gymnasium import spaces
from helpers import HAS_LZ4
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from sb3_dueling import PrioritizedReplayBuffer

GAMMA = 0.9
ALPHA = 0.5
BETA = 0.7
EPS = 0.01
SPACE = spaces.Dict(stack=spaces.Box(0, 255, (2, 16, 16), np.uint8), state=spaces.Box(0, np.inf, (1,)))


def make_observations(states):
    frames = np.array([[state // 2, (state + 1) // 2] for state in states], np.uint8)
    return dict(stack=np.tile(frames[:, :, None, None], (16, 16)), state=np.array(states, np.float32)[:, None])


class BufferMachine(RuleBasedStateMachine):
    @initialize(n_rows=st.integers(1, 6), n_envs=st.integers(1, 3), n_steps=st.integers(1, 5), compress=st.booleans())
    def create(self, n_rows, n_envs, n_steps, compress):
        self.buffer = PrioritizedReplayBuffer(
            *(n_rows * n_envs, SPACE, spaces.Discrete(3), "cpu", n_envs),
            **dict(n_steps=n_steps, gamma=GAMMA, alpha=ALPHA, beta=BETA, eps=EPS, compress_frames=compress and HAS_LZ4),
        )
        self.n_rows = n_rows
        self.n_envs = n_envs
        self.n_steps = n_steps
        self.history = []
        self.states = [10 * env for env in range(n_envs)]
        self.max_priority = 1.0

    def get_stored_transitions(self):
        """Map each buffer index to (time, env)."""
        times = range(max(len(self.history) - self.n_rows, 0), len(self.history))
        return {time % self.n_rows * self.n_envs + env: (time, env) for time in times for env in range(self.n_envs)}

    @rule(endings=st.lists(st.sampled_from([None, None, None, "done", "limit", "jump"]), min_size=3, max_size=3))
    def add(self, endings):
        time = len(self.history)
        endings = endings[: self.n_envs]
        steps = [
            dict(state=state, action=(time + env) % 3, reward=time - 2.0 * env, ending=ending, priority=self.max_priority)
            for env, (state, ending) in enumerate(zip(self.states, endings, strict=True))
        ]
        self.buffer.add(
            make_observations(self.states),
            make_observations([state + 1 for state in self.states]),
            *(np.array([step[name] for step in steps]) for name in ("action", "reward")),
            np.array([ending in ("done", "limit") for ending in endings]),
            [{"TimeLimit.truncated": ending == "limit"} for ending in endings],
        )
        self.history.append(steps)
        self.states = [state + (3 if ending else 1) for state, ending in zip(self.states, endings, strict=True)]

    @precondition(lambda self: self.history)
    @rule()
    def mark_discontinuity(self):
        self.buffer.mark_discontinuity()
        for step in self.history[-1]:
            step["ending"] = step["ending"] or "jump"

    @precondition(lambda self: self.history)
    @rule(updates=st.lists(st.tuples(st.integers(0, 17), st.floats(-1e6, 1e6)), max_size=5))
    def update_priorities(self, updates):
        stored = self.get_stored_transitions()
        updates = [(index % len(stored), error) for index, error in updates]
        self.buffer.update_priorities([index for index, _ in updates], [error for _, error in updates])
        for index, error in updates:
            time, env = stored[index]
            self.history[time][env]["priority"] = abs(error) + EPS
            self.max_priority = max(self.max_priority, abs(error) + EPS)

    @rule()
    def save_and_load(self):
        self.buffer = pickle.loads(pickle.dumps(self.buffer))

    @precondition(lambda self: len(self.history) > 8)
    @rule()
    def reset(self):
        self.buffer.reset()
        self.history = []
        self.max_priority = 1.0

    @precondition(lambda self: self.history)
    @invariant()
    def check_samples(self):
        stored = self.get_stored_transitions()
        sample = self.buffer.sample(6)
        priorities = {index: self.history[time][env]["priority"] ** ALPHA for index, (time, env) in stored.items()}
        assert self.buffer.sampler.tree.total == pytest.approx(sum(priorities.values()))
        for item, index in enumerate(sample.indices):
            time, env = stored[index]
            window = []
            for steps in self.history[time : time + self.n_steps]:
                window.append(steps[env])
                if steps[env]["ending"]:
                    break
            for name, state in (("observations", window[0]["state"]), ("next_observations", window[-1]["state"] + 1)):
                for key, expected in make_observations([state]).items():
                    assert np.array_equal(getattr(sample, name)[key][item], expected[0])
            expected = dict(
                actions=window[0]["action"],
                rewards=sum(step["reward"] * GAMMA**offset for offset, step in enumerate(window)),
                discounts=GAMMA ** len(window),
                dones=float(window[-1]["ending"] == "done"),
                weights=(priorities[index] / min(priorities[sampled_index] for sampled_index in sample.indices)) ** -BETA,
            )
            assert {name: getattr(sample, name)[item].item() for name in expected} == pytest.approx(expected, abs=1e-4)


TestBuffer = BufferMachine.TestCase
TestBuffer.settings = settings(max_examples=40, stateful_step_count=40, deadline=None, derandomize=True, database=None)
