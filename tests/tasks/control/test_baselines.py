"""Behaviour cloning, and the `finetune` evaluator."""

import copy

import pytest
import torch

import dingen
from dingen.config.validate import validate_section
from dingen.tasks.episodes.generate import Order, behaviour_data
from tests.support.toy import build_policy, marked_store, toy_family

CLONING = {"use_prompt": False, "use_returns": False}


@pytest.mark.parametrize("use_prompt", [False, True])
@pytest.mark.parametrize("use_returns", [False, True])
def test_cloning_alone_ignores_the_target_and_the_rewards(use_prompt, use_returns):
    def actions(target, reward):
        torch.manual_seed(0)
        policy = build_policy(
            "prompt_dt", use_prompt=use_prompt, use_returns=use_returns, target_return=target
        )
        policy.eval().reset(*([marked_store().demonstrations(0)] if use_prompt else []))
        return [policy.act([0.0, step], reward).item() for step in range(3)]

    assert (actions(0, 0) != actions(50, 0)) == (actions(0, 0) != actions(0, 5)) == use_returns


def finetuned(policy, tasks, **settings):
    family, section = toy_family(), validate_section("evaluator", {"type": "finetune", **settings})
    data = behaviour_data(family, "expert", Order(0, 2, 0))
    with torch.no_grad():
        return (
            dingen.EVALUATOR_REGISTRY.build(section, family, tasks, data).evaluate(policy.eval(), 0).per_task
        )


@pytest.mark.parametrize("name", ["prompt_dt", "metadiffuser"])
def test_the_order_of_tasks_changes_no_score_and_the_policy_stays_as_it_was(name):
    policy, settings = build_policy(name), {"steps": 3, "batch_size": 8, "episodes_per_task": 1}
    before = copy.deepcopy(policy.state_dict()), policy.config.model_dump()
    assert finetuned(policy, [2, 7], **settings) == finetuned(policy, [7, 2], **settings)
    torch.testing.assert_close(policy.state_dict(), before[0], rtol=0, atol=0)
    assert policy.config.model_dump() == before[1]


def test_fine_tuning_takes_a_clone_to_each_held_out_goal(train):
    cloned = train(overrides={"policy": CLONING}, train_iter=100)
    policy, settings = (
        dingen.load_policy(cloned.run_dir),
        {"steps": 60, "batch_size": 16, "learning_rate": 3e-3},
    )
    adapted = finetuned(policy, [2, 7], **settings)
    assert min(adapted.values()) > -1.5 > 0.5 * cloned.score
    assert max(finetuned(policy, [2, 7], wrong_task=True, **settings).values()) < -8


def test_fine_tuning_needs_demonstrations(train):
    with pytest.raises(dingen.UserError, match="fine-tuning needs demonstrations"):
        train(overrides={"evaluator": {"type": "finetune", "context": "own"}})
