"""Group advantages, against values worked apart from the code."""

import pytest
import torch
from hypothesis import given, strategies as st

import dingen

NAMES = "grpo", "dr_grpo", "leave_one_out", "mapo"
# Rewards, then the z-score and MAPO's advantage of each distinct one.
TABLE = [
    ([1, 0, 0, 0], [1.5, -0.5], [1.875, -0.625]),
    ([1, 1, 0, 0], [0.8660, -0.8660], [0.8660, -0.8660]),
    ([1, 1, 1, 0], [0.5, -1.5], [0.4583, -1.375]),
    ([1, *[0] * 7], [2.4749, -0.3536], [5.0202, -0.7172]),
    ([*[1] * 7, 0], [0.3536, -2.4749], [0.2350, -1.6453]),
    ([0.9, 1, 1, 1], [-1.5, 0.5], [-1.1442, 0.3814]),
    ([0, 0.1, 0.1, 0.1], [-1.5, 0.5], [-1, 0.3333]),
    ([0.1, 0, 0, 0], [1.5, -0.5], [3, -1]),
    ([1, 0.1, 0.1, 0], [1.4924, -0.4264, -0.6396], [1.7026, -0.4865, -0.7297]),
]


def advantages(name, *groups, **settings):
    kind, rewards = dingen.ADVANTAGE_REGISTRY.get(name), torch.tensor(groups, dtype=torch.float32)
    return kind(kind.Config(**settings))(rewards, rewards >= 1)


def distinct(name, rewards, **settings):
    return list(dict(zip(rewards, advantages(name, rewards, **settings)[0].tolist(), strict=True)).values())


@pytest.mark.parametrize(("rewards", "z_scores", "mixed"), TABLE)
def test_the_worked_values(rewards, z_scores, mixed):
    assert distinct("grpo", rewards) == pytest.approx(z_scores, abs=1e-3)
    assert distinct("mapo", rewards) == pytest.approx(mixed, abs=1e-3)


def test_mapos_weights_are_not_swapped():
    """With one success in four, z is 1.5 and the percent deviation 3. Swapped weights would give 2.625."""
    assert distinct("mapo", [1, 0, 0, 0])[0] == pytest.approx(0.75 * 1.5 + 0.25 * 3, abs=1e-3)


def test_the_other_estimators_and_the_populations_spread():
    assert distinct("dr_grpo", [1, 0, 0, 0]) == pytest.approx([0.75, -0.25])
    assert distinct("leave_one_out", [1, 0, 0, 0]) == pytest.approx([1, -1 / 3])
    assert distinct("grpo", [1, 0, 0, 0], correction=0) == pytest.approx([1.7320, -0.5773], abs=1e-3)
    assert distinct("mapo", [1, 0, 0, 0], correction=0) == pytest.approx([2.0490, -0.6830], abs=1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_equal_rewards_give_exactly_zero_and_a_group_of_one_is_refused(name):
    assert not advantages(name, *([value] * 7 for value in (0, 0.1, 0.7, 1, 1234.567))).any()
    with pytest.raises(dingen.UserError, match="group of one"):
        advantages(name, [1])


def test_negative_rewards_need_mapos_floor():
    with pytest.raises(dingen.UserError, match=r"A reward is -1.*policy\.advantage\.reward_floor"):
        advantages("mapo", [1, -1])
    assert distinct("mapo", [1, *[-1] * 7], reward_floor=-1) == pytest.approx([5.0202, -0.7172], abs=1e-3)
    assert distinct("grpo", [1, -1]) == pytest.approx([0.7071, -0.7071], abs=1e-3)


@pytest.mark.parametrize("name", NAMES)
@given(groups=st.lists(st.lists(st.integers(0, 12), min_size=5, max_size=5), min_size=2, max_size=3))
def test_a_group_sums_to_zero_keeps_its_order_and_ignores_the_others(name, groups):
    rewards = torch.tensor(groups) / 10
    found = advantages(name, *rewards.tolist())
    assert found.sum(1).abs().max() < 1e-4
    assert torch.equal(
        (found[:, None] - found[..., None]).sign(), (rewards[:, None] - rewards[..., None]).sign()
    )
    torch.testing.assert_close(found[:1], advantages(name, rewards[0].tolist()))


def test_the_upper_clip_is_apart_from_the_lower():
    log_probs = torch.tensor([1.5, 1.25, 0.75]).log().requires_grad_()
    terms = dingen.clipped_surrogate(
        log_probs, torch.zeros(3), torch.tensor([1, 1, -1]), 0.2, upper_clip=0.28
    ).terms
    assert terms.tolist() == pytest.approx([-1.28, -1.25, 0.8])
    assert torch.autograd.grad(terms.sum(), log_probs)[0].tolist() == pytest.approx([0, -1.25, 0])
