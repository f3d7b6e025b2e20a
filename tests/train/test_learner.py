import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dingen
from dingen.policies.updates import LearnConfig
from dingen.train.learner import Learner, rate_factor
from dingen.train.progress import stage_ends
from tests.support.toy import toy_family

BATCH = {
    "x": torch.arange(10.0).view(5, 2),
    "mask": torch.tensor([[1, 1], [0, 0], [0, 1], [1, 1], [1, 0]]).bool(),
}


class Two(dingen.Policy):
    def __init__(self, **learn):
        super().__init__(dingen.Policy.Config(learn=learn), toy_family().spec)
        self.a, self.b = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.tensor(2.0))

    def loss(self, batch):
        return dingen.Loss.mean((self.a * batch["x"] - self.b).square(), batch["mask"])


def learner_for(policy, *updates):
    return Learner(policy, dingen.Stage("only", updates) if updates else policy.stages()[0], 10)


@pytest.mark.parametrize("micro_batch_size", [None, 1, 2, 9])
def test_steps_equal_plain_adamw_on_the_masked_mean_however_the_batch_is_cut(micro_batch_size):
    policy = Two(learning_rate=0.1, weight_decay=0.3, max_grad_norm=20.0, micro_batch_size=micro_batch_size)
    plain, learner = Two(), learner_for(policy)
    optimiser = torch.optim.AdamW(plain.parameters(), 0.1, weight_decay=0.3)
    for done in range(6):
        optimiser.zero_grad()
        loss = (plain.a * BATCH["x"] - plain.b).square()[BATCH["mask"]].mean()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 20.0)
        optimiser.step()
        metrics = learner.step(BATCH, done)
        assert_close(
            [metrics["loss"], metrics["grad_norm"], policy.a, policy.b], [loss, norm, plain.a, plain.b]
        )


def test_a_batch_of_padding_changes_nothing():
    policy = Two()
    assert learner_for(policy).step(BATCH | {"mask": torch.zeros(5, 2).bool()}, 0)["loss"] == 0
    assert (policy.a.item(), policy.b.item()) == (1, 2)


def test_an_update_trains_its_parameters_of_at_its_own_rate_and_frequency():
    policy = Two(learning_rate=0.1)
    learner = learner_for(
        policy,
        dingen.Update("first", policy.loss, [policy.a]),
        dingen.Update("second", policy.loss, [policy.b], every=2, learning_rate=0.5),
    )
    # Adam's first step moves a weight by exactly the rate.
    assert "second/loss" not in learner.step(BATCH, 0)
    assert (policy.a.item(), policy.b.item(), policy.b.grad) == (pytest.approx(0.9), 2, None)
    metrics = learner.step(BATCH, 1)
    assert policy.b.item() == pytest.approx(2.5)
    assert metrics["loss"] == metrics["first/loss"] + metrics["second/loss"]


def test_an_update_may_have_a_schedule_of_its_own():
    policy = Two(learning_rate=0.1, schedule="cosine")
    learner = learner_for(
        policy,
        dingen.Update("falling", policy.loss, [policy.a]),
        dingen.Update("steady", policy.loss, [policy.b], schedule="constant"),
    )
    # Halfway through, a cosine schedule is at half its rate.
    assert learner.step(BATCH, 5)["learning_rate"] == pytest.approx(0.05)
    assert (policy.a.item(), policy.b.item()) == pytest.approx((0.95, 2.1))


def test_a_target_follows_by_its_rate():
    policy, follower = Two(learning_rate=0.1), Two()
    target = dingen.Target(follower, policy, 0.25)
    learner_for(policy, dingen.Update("u", policy.loss, [policy.a], targets=[target])).step(BATCH, 0)
    assert follower.a.item() == pytest.approx(0.75 * 1 + 0.25 * 0.9)


def test_the_average_is_decay_times_old_plus_the_rest_times_new():
    policy = Two(learning_rate=0.1, ema_decay=0.8)
    learner = learner_for(policy)
    learner.step(BATCH, 0)
    with learner.averaged():
        assert policy.a.item() == pytest.approx(0.8 * 1 + 0.2 * 0.9)
    assert policy.a.item() == pytest.approx(0.9)
    learner.finish()
    assert policy.a.item() == pytest.approx(0.98)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.853553, 0.5, 0.146447]),
    ],
)
def test_schedules(schedule, expected):
    config = LearnConfig(schedule=schedule, warmup_iter=2)
    assert [rate_factor(config, done, 6) for done in range(6)] == pytest.approx(expected, abs=1e-6)


def test_stages_share_the_run_in_proportion_and_each_gets_an_iteration():
    stages = [dingen.Stage("a", [], 2), dingen.Stage("b", [], 5), dingen.Stage("c", [], 0.001)]
    assert stage_ends(stages[:2], 700) == [200, 700]
    assert stage_ends(stages, 3) == [1, 2, 3]
    with pytest.raises(dingen.UserError, match="3 stages"):
        stage_ends(stages, 2)
