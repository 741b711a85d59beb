"""Selects the fastest backend that supports a policy."""

from contextlib import suppress
from typing import NamedTuple

import torch as th
from stable_baselines3.common.preprocessing import get_flattened_obs_dim
from stable_baselines3.common.torch_layers import NatureCNN

from sb3_dueling.learners import torch_internals
from sb3_dueling.learners.adam import check_adam, check_lazy_adam
from sb3_dueling.learners.base import InferenceBackend, Learner, UnsupportedPolicyError
from sb3_dueling.learners.eager import EagerLearner
from sb3_dueling.learners.fused import FusedLearner
from sb3_dueling.learners.numpy_inference import NumpyInference
from sb3_dueling.learners.supported_modules import CONVOLUTION_EXTRACTORS, NUMBA_MLP_MODULES, check_module_types
from sb3_dueling.learners.threads import limit_to_one_thread
from sb3_dueling.networks import NatureConvolutions, is_flatten_only, is_grid_only
from sb3_dueling.policies import DuelingDQNPolicy

# The fixed overheads of a step, in units of work: the number of weights times the batch size.
TORCH_OVERHEAD = 11_000_000
SECOND_THREAD_OVERHEAD = 2_000_000
MIN_PARALLEL_WORK = 2 * SECOND_THREAD_OVERHEAD  # below this, a second thread costs more than it saves
# PyTorch's cost per unit of work. It makes better use of the caches on large matrices, but its convolutions are slower.
DENSE_TORCH_COST = 0.8
NATURE_TORCH_COST = 1.6
QUANTILE_PAIR_WORK = 8  # of each pair of quantiles in the loss
SIMD_LANES = 16  # a smaller batch takes the Numba backend just as long


class LearnerOptions(NamedTuple):
    batch_size: int
    accelerate: bool = True
    bfloat16: bool = False
    verbose: int = 0


@th.inference_mode(False)  # a prediction may create the learner, whose tensors training must be able to change
def select_learner(policy: DuelingDQNPolicy, options: LearnerOptions) -> tuple[Learner, str]:
    """Return the fastest learner that supports the policy, and the reason for the choice."""
    policy.sync_optimizer_parameters()
    if not options.accelerate:
        return EagerLearner(policy, options.bfloat16), "accelerate=False"
    if policy.device.type not in ("cpu", "cuda"):
        return EagerLearner(policy, options.bfloat16), f"there is no fast path for {policy.device.type} devices"
    if missing := torch_internals.find_missing_api():
        return EagerLearner(policy, options.bfloat16), f"the internals of this PyTorch version differ: {missing}"
    learner, reason = _create_fast_learner(policy, options)
    # For larger work PyTorch runs several threads, and those of NumPy's BLAS would spin beside them.
    if isinstance(learner, EagerLearner) and _count_work(policy, options.batch_size) < MIN_PARALLEL_WORK:
        learner.inference_backend = _create_numpy_inference(policy, options)
    return _limit_threads(learner, options.batch_size), reason


def select_inference_backend(policy: DuelingDQNPolicy, options: LearnerOptions) -> InferenceBackend:
    """Return the fastest backend for action scores that does not import Numba."""
    if not options.accelerate or policy.device.type != "cpu":
        return select_learner(policy, options._replace(batch_size=1))[0]
    return _create_numpy_inference(policy, options) or _limit_threads(EagerLearner(policy, options.bfloat16), 1)


def _create_numpy_inference(policy: DuelingDQNPolicy, options: LearnerOptions) -> NumpyInference | None:
    """Return None unless the network is a small MLP on the CPU."""
    if not (_is_on_gpu(policy) or options.bfloat16) and _count_weights(policy) < SECOND_THREAD_OVERHEAD:
        with suppress(UnsupportedPolicyError):
            return NumpyInference(policy)
    return None


def select_device(policy: DuelingDQNPolicy, default: th.device, options: LearnerOptions) -> th.device:
    """Resolve ``device="auto"``, which SB3 resolves to ``default``."""
    if default.type == "cpu" or not _is_faster_on_cpu(policy, options):
        return default
    if options.verbose >= 1:
        print(f"Using cpu device instead of {default}, as the network is a small MLP. Pass `device` to choose.")
    return th.device("cpu")


def _is_faster_on_cpu(policy: DuelingDQNPolicy, options: LearnerOptions) -> bool:
    """Whether the Numba backend would finish a step before PyTorch has launched it. This does not import Numba."""
    if not options.accelerate or options.bfloat16:
        return False
    try:
        check_module_types(policy, NUMBA_MLP_MODULES)
        check_adam(policy)
        check_lazy_adam(policy)
    except UnsupportedPolicyError:
        return False
    quantile_work = QUANTILE_PAIR_WORK * options.batch_size * (policy.q_net.n_quantiles or 0) ** 2
    return _count_work(policy, options.batch_size) + quantile_work < TORCH_OVERHEAD


def _create_fast_learner(policy: DuelingDQNPolicy, options: LearnerOptions) -> tuple[Learner, str]:
    on_gpu = _is_on_gpu(policy)
    try:
        if on_gpu:
            from sb3_dueling.learners.cuda.learner import CudaGraphLearner

            return CudaGraphLearner(policy, options.bfloat16), "the device is a GPU"
        if options.bfloat16:
            raise UnsupportedPolicyError("bfloat16=True")
        n_threads = _count_numba_threads(policy, options.batch_size)
        return _create_numba_learner(policy, n_threads), "the network is small and its Q layers are supported"
    except UnsupportedPolicyError as reason:
        try:
            return FusedLearner(policy, options.bfloat16, asynchronous=on_gpu), str(reason)
        except UnsupportedPolicyError as optimizer_reason:
            return EagerLearner(policy, options.bfloat16), str(optimizer_reason)


def _is_on_gpu(policy: DuelingDQNPolicy) -> bool:
    return policy.device.type == "cuda"


def _create_numba_learner(policy: DuelingDQNPolicy, n_threads: int) -> Learner:
    try:
        from sb3_dueling.jit import IS_JIT_DISABLED

        if IS_JIT_DISABLED:
            raise UnsupportedPolicyError("NUMBA_DISABLE_JIT is set")
        from sb3_dueling.learners.numba.learner import NumbaLearner, TwoThreadLearner
    except (ImportError, OSError) as error:  # llvmlite raises the latter when its library does not load
        raise UnsupportedPolicyError(f"Numba cannot be imported: {error}") from error
    return NumbaLearner(policy) if n_threads == 1 else TwoThreadLearner(policy)


def _count_numba_threads(policy: DuelingDQNPolicy, batch_size: int) -> int:
    """Compare the estimated costs of a step, within the number of threads that PyTorch may use."""
    n_threads = th.get_num_threads()
    extractor = policy.q_net.features_extractor
    work = _count_work(policy, batch_size)
    costs: dict[int, float] = {1: work}
    if (
        n_threads > 1
        and batch_size >= 2 * SIMD_LANES
        and not policy.q_net.lookups  # summing the two gradients would read every column
        and (type(extractor) in CONVOLUTION_EXTRACTORS or is_grid_only(extractor) or is_flatten_only(extractor))
    ):
        costs[2] = work / 2 + SECOND_THREAD_OVERHEAD
    is_nature = type(extractor) in (NatureCNN, NatureConvolutions)
    if TORCH_OVERHEAD + (NATURE_TORCH_COST if is_nature else DENSE_TORCH_COST) * work / n_threads < min(costs.values()):
        raise UnsupportedPolicyError("the network and batch are large enough for PyTorch to be faster")
    return min(costs, key=costs.__getitem__)


def _count_work(policy: DuelingDQNPolicy, batch_size: int) -> int:
    return max(batch_size, SIMD_LANES) * _count_weights(policy)


def _count_weights(policy: DuelingDQNPolicy) -> int:
    """Count the weights that the forward pass of one observation reads."""
    n_unread = sum(layer.out_features * (layer.in_features - len(layer.starts)) for layer in policy.q_net.lookups)
    return sum(parameter.numel() for parameter in policy.q_net.parameters()) - n_unread


def _limit_threads(learner: Learner, batch_size: int) -> Learner:
    """Limit PyTorch to one thread if the work is too small for more."""
    policy = learner.policy
    n_positions = get_flattened_obs_dim(policy.observation_space)  # a convolution may apply its weights at each of them
    work = batch_size * sum(each.numel() * (n_positions if each.ndim > 2 else 1) for each in policy.q_net.parameters())
    if policy.device.type == "cpu" and learner.uses_torch and th.get_num_threads() > 1 and work < MIN_PARALLEL_WORK:
        for name in ("step", "compute_action_scores", "update_target"):
            setattr(learner, name, limit_to_one_thread(getattr(learner, name)))
    return learner
