"""Capturing a function as a CUDA graph, without side effects, and checking the graph against the function."""

import gc
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch as th

from sb3_dueling.batch import Batch, to_device
from sb3_dueling.learners.base import UnsupportedPolicyError
from sb3_dueling.learners.cuda.inputs import StaticInputs
from sb3_dueling.type_aliases import Inputs

Function = Callable[[Any], th.Tensor]

LOCK = threading.RLock()  # torch allows one capture at a time in a process
# In torch 2.13, destroying a graph frees the cuBLAS workspace of its stream, so no two live graphs may share one.
_graphs_by_stream: WeakValueDictionary[int, th.cuda.CUDAGraph] = WeakValueDictionary()


@th.inference_mode(False)  # or the graph's inputs could not be written outside of that mode
def capture_verified_graph(
    function: Function, inputs: Inputs | Batch, state: list[list[th.Tensor]], device: th.device
) -> Function:
    """
    Capture ``function``. Raises ``UnsupportedPolicyError`` if that fails, or if a replay does not do what ``function`` does.

    :param inputs: Arrays or tensors, in any structure that ``map_arrays`` takes. The returned function takes the same.
    :param state: Groups of the tensors that ``function`` changes. They are left as they were.
    """
    snapshots = [[tensor.clone() for tensor in group] for group in state]

    def run_and_restore[Result](run: Callable[[], Result]) -> tuple[Result, list[th.Tensor]]:
        """Return what ``run`` returns and the change in each group, and restore the groups."""
        groups = [
            list(zip(group, snapshot_group, strict=True)) for group, snapshot_group in zip(state, snapshots, strict=True)
        ]
        try:
            with LOCK:
                result = run()
            return result, [
                th.cat([(tensor.float() - snapshot.float()).flatten() for tensor, snapshot in group]) for group in groups
            ]
        finally:
            for group in groups:
                for tensor, snapshot in group:
                    tensor.copy_(snapshot)

    def replay(new_inputs: Inputs | Batch) -> th.Tensor:
        static_inputs.load(new_inputs)
        launch()
        return output

    # The eager run comes first: its errors are the user's, and `.grad` should end up as the graph's tensors.
    expected, expected_deltas = run_and_restore(lambda: function(to_device(inputs, device)))
    # Capture on other inputs than those of the check, which then sees any value that was frozen into the graph.
    static_inputs = StaticInputs(inputs, device)
    try:
        (launch, output), _ = run_and_restore(lambda: capture(lambda: function(static_inputs.tensors), device))
    except RuntimeError as error:
        raise UnsupportedPolicyError(str(error)) from error
    actual, deltas = run_and_restore(lambda: replay(inputs))

    # Compared by norm: GPU sums are not reproducible, and Adam turns the noise in a tiny gradient into a full step.
    tolerances = [0.01] + [0.1] * len(deltas)
    for replayed, eager, tolerance in zip([actual, *deltas], [expected, *expected_deltas], tolerances, strict=True):
        if expected.isfinite().all() and not (replayed - eager).norm() <= tolerance * eager.norm():
            raise UnsupportedPolicyError("its first replay differs from the eager step")
    return replay


def capture(function: Callable[[], th.Tensor], device: th.device) -> tuple[Callable[[], None], th.Tensor]:
    """Return a function that launches the graph, and the tensor that each launch fills."""
    gc.collect()  # an old graph that is collected during the capture would break it
    with th.cuda.device(device):
        streams = [th.cuda.Stream() for _ in range(len(_graphs_by_stream) + 1)]
        stream = next((candidate for candidate in streams if candidate.cuda_stream not in _graphs_by_stream), None)
        if stream is None:
            raise RuntimeError("every stream in torch's pool already has a graph")
        stream.wait_stream(th.cuda.current_stream())
        # This context restores the current stream even when a failed capture does not.
        with th.cuda.stream(stream):
            try:
                for _ in range(2):  # libraries set up their handles and workspaces, which a capture forbids
                    function()
                graph = th.cuda.CUDAGraph()
                with th.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    output = function()
            finally:
                stream.synchronize()
    _graphs_by_stream[stream.cuda_stream] = graph
    return graph.replay, output
