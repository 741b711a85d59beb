import numpy as np
import pytest
import torch as th
from torch.nn import functional

from sb3_dueling import td
from sb3_dueling.networks.heads import combine_streams


@pytest.fixture(params=[np.array, th.tensor], ids=["numpy", "torch"])
def array(request):
    return request.param


@pytest.mark.parametrize(
    ("dueling", "expected"), [("mean", [[-1, 1], [-5, 15]]), ("max", [[-2, 0], [-15, 5]]), ("sum", [[1, 3], [15, 35]])]
)
def test_advantages_are_centered_per_state(dueling, expected):
    assert combine_streams(th.tensor([[0.0], [5.0]]), th.tensor([[1.0, 3.0], [10.0, 30.0]]), dueling).tolist() == expected


LINEAR = th.tensor(0.0)


def gather_values(outputs, next_scores, next_outputs, actions, masks=None, next_masks=None, curvature=LINEAR):
    arrays = outputs, next_scores, next_outputs, actions, masks, next_masks
    return td.gather_branch_values(*(None if array is None else th.as_tensor(array) for array in arrays), curvature)


def test_next_value_is_selected_by_next_scores_and_evaluated_by_next_outputs():
    assert gather_values([[0.0, 0.0]], [[1.0, 2.0]], [[10.0, 5.0]], [0]).q_next.tolist() == [5]


def test_greedy_and_next_values_ignore_masked_actions():
    masks = [[False, True, True]]
    values = gather_values([[9.0, 1.0, 3.0]], [[9.0, 1.0, 2.0]], [[7.0, 3.0, 5.0]], [1], masks, masks)
    assert [value.item() for value in values] == [1, 1, 3, 5]


def test_compute_objective_matches_manual_calculation():
    outputs = th.tensor([[1.0, 5.0], [2.0, 0.0]], requires_grad=True)
    # The targets are 3 + 4 / 2 minus half of the action gap of 4, and 1.5.
    results = td.compute_objective(
        values=gather_values(outputs, [[1.0, 2.0]] * 2, [[9.0, 4.0]] * 2, [0, 0]),
        returns=th.tensor([3.0, 1.5]),
        discounts=th.tensor([0.5, 0.0]),
        weights=th.tensor([0.5, 1.0]),
        curvature=LINEAR,
        advantage_learning=0.5,
        loss_index=list(td.LOSSES).index("huber"),
    )
    assert [field.tolist() for field in results] == [[4, 0], [-2, 0.5], [-2, 0.5], [0.75, 0.125], [-0.5, 0.5]]
    assert th.autograd.grad(results.losses.sum(), outputs)[0].tolist() == [[-0.5, 0], [0.5, 0]]  # no gradient through the gap


def test_expanded_objective_is_stationary_at_the_mean_target():
    # sinh(ln 2) is 0.75 and cosh(ln 2) is 1.25, so Q is 7.5 and dQ/dz is 1.25.
    curvature = th.tensor(0.1)
    output = th.tensor([[10 * np.log(2)]], dtype=th.float32, requires_grad=True)
    values = gather_values(output.expand(3, 1), [[0.0]] * 3, [[0.0]] * 3, [0] * 3, curvature=curvature)
    results = td.compute_objective(values, th.tensor([0, 0, 22.5]), th.zeros(3), th.ones(3), curvature, 0.0, 1)
    assert results.td_errors.tolist() == pytest.approx([7.5, 7.5, -15])
    assert results.output_errors.tolist() == pytest.approx([6, 6, -12])
    assert th.autograd.grad(results.losses[0], output, retain_graph=True)[0].item() == pytest.approx(12)
    assert th.autograd.grad(results.losses.sum(), output)[0].item() == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("curvature", [0.0, 0.1])
def test_compress_values_inverts_expand_values(curvature):
    outputs = th.tensor([-200, -1e-9, 0, 3, 90])
    th.testing.assert_close(td.compress_values(td.expand_values(outputs, th.tensor(curvature)), th.tensor(curvature)), outputs)


def test_huber_loss_applies_per_sample_weights(array):
    assert td.compute_huber_loss(array([1.5, -3.5]), array([1.0, 0.5]))[0].tolist() == [1, 1.5]


@pytest.mark.parametrize(("loss", "reference"), [("huber", functional.smooth_l1_loss), ("mse", functional.mse_loss)])
def test_losses_and_derivatives_match_torch(loss, reference):
    errors = th.tensor([-3, -1, -0.2, 0, 0.7, 1, 5], requires_grad=True)
    weights = th.linspace(0.1, 1, 7)
    expected = weights * reference(errors, th.zeros(7), reduction="none")
    losses, derivatives = td.LOSSES[loss](errors, weights)
    th.testing.assert_close(losses, expected)
    (expected_derivatives,) = th.autograd.grad(expected.sum(), errors)
    th.testing.assert_close(derivatives, expected_derivatives)
    th.testing.assert_close(th.autograd.grad(losses.sum(), errors)[0], expected_derivatives)
