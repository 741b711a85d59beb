"""On a GPU a step is bound by kernel launches, so the fused learner's step is captured once and replayed."""

import warnings
from collections.abc import Callable, Hashable

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_dueling.batch import Batch, to_device
from sb3_dueling.learners.base import StepSettings, UnsupportedPolicyError
from sb3_dueling.learners.cuda.capture import LOCK, Function, capture_verified_graph
from sb3_dueling.learners.cuda.inputs import get_signature
from sb3_dueling.learners.fused import FusedLearner
from sb3_dueling.learners.supported_modules import CAPTURABLE_MODULES, check_module_types
from sb3_dueling.policies import DuelingDQNPolicy
from sb3_dueling.type_aliases import Inputs, Observations


class CudaGraphLearner(FusedLearner):
    """
    One graph for the gradient step and one for acting, for each input signature and set of settings.
    Raises ``UnsupportedPolicyError`` unless the networks consist of ``CAPTURABLE_MODULES`` only.
    """

    name = "CUDA graphs"
    # Of each kind. A graph holds its own memory, so further signatures and settings run eagerly.
    MAX_GRAPHS = 4

    def __init__(self, policy: DuelingDQNPolicy, bfloat16: bool = False) -> None:
        check_module_types(policy, CAPTURABLE_MODULES)
        super().__init__(policy, bfloat16, asynchronous=True)
        self._learning_rate = th.zeros((), device=self.device)  # a Python number would be a constant in the graph
        self._step_graphs: dict[Hashable, Function] = {}
        self._acting_graphs: dict[Hashable, Function] = {}
        self._capture_failed = False

    def launch_step(self, batch: Batch, settings: StepSettings) -> th.Tensor:
        self._learning_rate.fill_(self.adam.group["lr"])
        key = (get_signature(batch), settings, self.adam.get_hyperparameters())
        if key not in self._step_graphs and len(self._step_graphs) == self.MAX_GRAPHS:
            warnings.warn("The batch size or a setting keeps changing, so steps with new values run eagerly.", stacklevel=1)
        return self._run_graph(self._step_graphs, key, lambda inputs: self.run_step(inputs, settings), batch, self._get_state)

    def compute_action_scores(self, observations: Observations) -> np.ndarray:
        with LOCK:  # a graph has one set of inputs and outputs, whichever thread calls it
            return super().compute_action_scores(observations).copy()

    def launch_action_scores(self, observations: Observations) -> th.Tensor:
        key = get_signature(observations)
        return self._run_graph(self._acting_graphs, key, self.forward_action_scores, observations, list)

    def forward_online(self, observations: PyTorchObs, **kwargs: bool) -> th.Tensor:
        # A tensor that a script has computed from a weight ties its gradient to the default stream, which fails a capture.
        self._leaves = {
            name: parameter.detach().requires_grad_(parameter.requires_grad)
            for name, parameter in self.online.named_parameters()
        }
        return th.func.functional_call(self.online, self._leaves, (observations,), kwargs)

    def backward(self, loss: th.Tensor) -> None:
        loss.backward()
        for parameter, leaf in zip(self.parameters, self._leaves.values(), strict=True):
            parameter.grad = leaf.grad

    def get_learning_rate(self) -> th.Tensor:
        return self._learning_rate

    def rebind_optimizer_state(self) -> None:
        if self._network_guard():
            self.adam.rebind_state()

    def _get_state(self) -> list[list[th.Tensor]]:
        networks = [list(network.state_dict().values()) for network in (self.online, self.target)]
        return [*networks, self.adam.exp_avgs, self.adam.exp_avg_sqs, self.adam.steps]

    def _run_graph(
        self,
        graphs: dict[Hashable, Function],
        key: Hashable,
        function: Function,
        inputs: Inputs | Batch,
        get_state: Callable[[], list],
    ) -> th.Tensor:
        if key not in graphs and len(graphs) < self.MAX_GRAPHS and not self._capture_failed:
            try:
                graphs[key] = capture_verified_graph(function, inputs, get_state(), self.device)
            except UnsupportedPolicyError as error:
                self._capture_failed = True
                warnings.warn(f"This network cannot be captured as a CUDA graph, so it runs eagerly: {error}", stacklevel=1)
        return graphs[key](inputs) if key in graphs else function(to_device(inputs, self.device))
