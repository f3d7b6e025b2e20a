"""`load_policy`, and acting in a user's own gymnasium loop."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import dingen
from dingen.data.formats import native
from dingen.tasks.episodes.generate import Order, behaviour_data
from dingen.utils.seeds import derive_seed
from tests.support.toy import marked_store, toy_family


def test_a_loaded_policy_repeats_the_evaluation_with_no_dataset(train):
    family = toy_family()
    data = behaviour_data(family, "expert", Order(4, 2, 0))
    native.write(data, Path("data"))
    result = train(overrides={"dataset.path": "data", "evaluator.episodes_per_task": 1}, train_iter=40)
    shutil.rmtree("data")
    shutil.move(result.run_dir / "ckpt" / "iter_000000040", "alone")
    policy = dingen.load_policy("alone")
    shown = [
        {key: getattr(e, key).tolist() for key in ("observations", "actions", "rewards")}
        for e in data.demonstrations(7)
    ]
    seed = derive_seed(derive_seed(0, "evaluation"), 7, 0)
    env = family.make_env(family.tasks[7])
    for _ in range(2):
        policy.reset(shown, seed=seed)
        observation, reward, total = env.reset(seed=seed)[0], None, 0.0
        for _ in range(12):
            observation, reward, *_ = env.step(policy.act(observation, reward))
            total += reward
        assert total == pytest.approx(result.per_task[7], abs=1e-4)


def test_loading_leaves_the_callers_random_numbers_alone(train):
    run_dir = train().run_dir
    state = torch.get_rng_state()
    dingen.load_policy(run_dir)
    assert torch.equal(torch.get_rng_state(), state)


def test_episodes_may_be_longer_and_demonstrations_shorter_than_in_training(train):
    policy = dingen.load_policy(train().run_dir)
    policy.reset(marked_store([0], lengths=(1,), prompts=0))
    assert np.isfinite([policy.act([0.0, 0.0], -1.0) for _ in range(30)]).all()


def test_misuse_is_explained(train):
    policy, store = dingen.load_policy(train().run_dir), marked_store([0, 1])
    wide = {"observations": np.ones((3, 5)), "actions": np.ones((3, 1)), "rewards": np.ones(3)}
    for call, words in [
        (lambda: policy.act([0, 0]), r"policy\.reset\(demonstration\)"),
        (lambda: policy.reset(store), r"mixes the tasks \[0, 1\]"),
        (lambda: policy.reset({"observations": []}), "needs observations, actions, rewards"),
        (lambda: policy.reset(wide), r"\(5,\), but the policy has \(2,\)"),
        (lambda: (policy.reset(store[0]), policy.act([0, 0, 0])), r"shape \(3,\)"),
        (lambda: (policy.reset(store[0]), policy.act([0, 0]), policy.act([0, 0])), "needs the last reward"),
    ]:
        with pytest.raises(dingen.UserError, match=words):
            call()
