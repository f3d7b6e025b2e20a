import numpy as np
import pytest
import torch

import dingen
from dingen.tasks.control.meta import MetaEvaluator
from tests.support.toy import build_policy, marked_store, toy_family


class Pusher(dingen.Policy):
    """Always pushes right, and keeps what it is shown."""

    def __init__(self, spec):
        super().__init__(dingen.Policy.Config(), spec)
        self.seen = []

    def actor(self, briefing):
        self.briefing = briefing
        return super().actor(briefing)

    def decide(self, observations):
        self.seen.append(observations)
        return torch.ones(len(observations), 1)


def evaluate(policy, tasks, episodes, family=None, seed=0):
    config = MetaEvaluator.Config(episodes_per_task=episodes)
    return MetaEvaluator(config, family or toy_family(), tasks, marked_store(tasks)).evaluate(policy, seed)


@pytest.mark.parametrize("wall", [1e9, 0.4])
def test_scores_are_means_of_whole_episodes_played_in_one_batch(wall):
    family = toy_family(wall=wall)
    policy = Pusher(family.spec)
    evaluation = evaluate(policy, [2, 7], 6, family)
    assert {len(batch) for batch in policy.seen} == {12}
    expected, lengths = {2: [], 7: []}, set()
    for task, start in zip(policy.briefing.tasks, policy.seen[0][:, 0].tolist(), strict=True):
        path = start + 0.2 * np.arange(1, 13)
        path = path[path - 0.2 <= wall]
        lengths.add(len(path))
        expected[task].append(-np.abs(path - family.tasks[task]).sum())
    assert lengths == ({12} if wall > 1 else {2, 3})
    assert [len(returns) for returns in expected.values()] == [6, 6]
    assert evaluation.per_task == pytest.approx(
        {task: np.mean(returns) for task, returns in expected.items()}
    )
    assert evaluation.score == pytest.approx(np.mean(list(expected.values())))
    assert evaluation.table[1]["std"] == pytest.approx(np.std(expected[7]), abs=1e-5)


def test_seeds_do_not_depend_on_the_batch():
    large, small, reseeded = (Pusher(toy_family().spec) for _ in range(3))
    evaluate(large, [2, 7], 3)
    evaluate(small, [7], 2)
    evaluate(reseeded, [7], 2, seed=1)
    assert len(large.seen[0].unique(dim=0)) == 6
    assert torch.equal(small.seen[0], large.seen[0][3:5])
    assert not torch.equal(small.seen[0], reseeded.seen[0])


def test_a_tasks_score_does_not_depend_on_the_other_tasks():
    policy = build_policy("prompt_dt").eval()
    assert evaluate(policy, [7], 3).per_task[7] == pytest.approx(
        evaluate(policy, [0, 2, 7], 3).per_task[7], abs=1e-4
    )


def test_a_policy_is_told_nothing_that_it_did_not_ask_for():
    policy = Pusher(toy_family().spec)
    evaluate(policy, [2], 1)
    assert (policy.briefing.demonstrations, policy.briefing.task_parameters) == (None, None)


def test_the_gauge_is_charted_against_its_target():
    policy = Pusher(toy_family().spec)
    charts = {chart.title: chart for chart in evaluate(policy, [0, 9], 1).charts}
    points = charts["Achieved against target position"].series[0]
    assert points.x == [-1, 1]
    assert points.y == pytest.approx((policy.seen[0][:, 0] + 1.3).tolist())
