"""GAE and the clipped objectives, against values worked by hand."""

import math

import pytest
import torch
from hypothesis import given, strategies as st

import dingen
from dingen.rl.advantages import generalised_advantages, standardised
from dingen.rl.surrogate import value_errors

NEVER, MIDDLE = torch.tensor([[False] * 3]), torch.tensor([[False, True, False]])


@pytest.mark.parametrize(
    ("successor", "terminated", "ended", "expected"),
    [
        (4.0, NEVER, MIDDLE, [2.97, 4.6, 3.8]),
        (4.0, MIDDLE, MIDDLE, [1.35, 1.0, 3.8]),
        (math.nan, MIDDLE, MIDDLE, [1.35, 1.0, 3.8]),
        (1.0, NEVER, NEVER, [2.5245, 3.61, 3.8]),
    ],
)
def test_gae_bootstraps_across_a_truncation_and_not_across_a_termination(
    successor, terminated, ended, expected
):
    kind = dingen.ADVANTAGE_REGISTRY.get("gae")
    gae = kind(kind.Config(discount=0.9, trace_decay=0.5))
    rewards, next_values = torch.tensor([[1.0, 2, 3]]), torch.tensor([[1.0, successor, 2]])
    assert gae(rewards, torch.ones(1, 3), next_values, terminated, ended)[0].tolist() == pytest.approx(
        expected
    )


@given(st.lists(st.floats(-5, 5), min_size=1, max_size=8), st.floats(0, 1))
def test_with_a_full_trace_the_advantage_is_the_return_less_the_value(rewards, discount):
    values, never = torch.randn(1, len(rewards) + 1), torch.zeros(1, len(rewards), dtype=torch.bool)
    found = generalised_advantages(
        torch.tensor([rewards]), values[:, :-1], values[:, 1:], never, never, discount, 1.0
    )
    total = sum(discount**t * reward for t, reward in enumerate([*rewards, values[0, -1].item()]))
    assert found[0, 0].item() == pytest.approx(total - values[0, 0].item(), abs=1e-4)


def test_the_surrogate_stops_only_what_has_gone_far_enough_the_right_way():
    ratios, advantages = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1]), torch.tensor([2.0, -2, 2, -2, 2])
    log_probs = ratios.log().requires_grad_()
    surrogate = dingen.clipped_surrogate(log_probs, torch.zeros(5), advantages, 0.2)
    assert surrogate.terms.tolist() == pytest.approx([-2.4, 3.0, -1.0, 1.6, -2.2])
    assert torch.autograd.grad(surrogate.terms.sum(), log_probs)[0].tolist() == pytest.approx(
        [0, 3, -1, 0, -2.2]
    )
    assert surrogate.kl.tolist() == pytest.approx([0.094535, 0.094535, 0.193147, 0.193147, 0.00469], abs=1e-5)
    assert surrogate.means()["clip_fraction"].item() == pytest.approx(0.8)


def test_a_clipped_value_gains_nothing_beyond_its_range():
    values, old, returns = torch.tensor([0.9, -1.0, 0.1]), torch.zeros(3), torch.ones(3)
    assert value_errors(values, old, returns, None).tolist() == pytest.approx([0.005, 2.0, 0.405])
    assert value_errors(values, old, returns, 0.2).tolist() == pytest.approx([0.32, 2.0, 0.405])


@pytest.mark.parametrize(
    ("given_", "expected"), [([1.0, 3, 5], [-1, 0, 1]), ([2.0, 2], [0, 0]), ([7.0], [7])]
)
def test_standardising_is_finite_for_equal_advantages_and_for_one(given_, expected):
    assert standardised(torch.tensor(given_)).tolist() == pytest.approx(expected)


def test_the_decoupled_surrogate_clips_around_the_old_policy_and_weighs_by_the_stale_one():
    new, old, behaviour = torch.tensor([[0.3, 0.22, 0.2], [0.2, 0.2, 0.2], [0.4, 0.16, 0.01]]).log()
    surrogate = dingen.clipped_surrogate(new, old, torch.ones(3), 0.2, behaviour)
    assert surrogate.terms.tolist() == pytest.approx([-1.2 * 0.5, -1.1 * 1.25, -2.0])
