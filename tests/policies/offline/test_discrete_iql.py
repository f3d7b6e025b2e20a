"""IQL with discrete actions, and masks of the legal ones."""

import math
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Dict, Discrete, MultiBinary

import dingen
from tests.support.by_hand import BATCH, CHOICE, LINEAR, fix, fix_critics
from tests.support.toy import build_policy

MASKED = replace(CHOICE, observation_shape=(4,), observation_parts=(("a", ()), ("action_mask", (3,))))
ODDS = [0.0, math.log(5), math.log(2)]


class MenuEnv(gymnasium.Env):
    """Action k pays k, but a draw decides which are on offer."""

    observation_space, action_space = Dict(action_mask=MultiBinary(4)), Discrete(4)

    def offer(self):
        self.legal = (self.np_random.permutation(4) < 2).astype(np.int8)
        return {"action_mask": self.legal}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.offer(), {}

    def step(self, action):
        assert self.legal[action]
        return self.offer(), float(action), False, False, {}


gymnasium.register("Menu-v0", MenuEnv, max_episode_steps=10)


@pytest.mark.parametrize(("columns", "total"), [(None, 3), ([1, 2, 3], 3), ([], 8)])
def test_the_losses_by_hand(columns, total):
    policy = fix_critics(
        build_policy("iql", MASKED, model=LINEAR, mask_columns=columns, inverse_temperature=0.5)
    )
    fix(policy.value_network, [12.0])
    fix(policy.actor_network, ODDS)
    seen = torch.tensor([[0.0, 1, 0, 1]] * 2)
    batch = BATCH | {"observations": seen, "next_observations": seen, "actions": torch.tensor([[1.0], [3.0]])}
    # The target critics give 10 for the first action and 14 for the last.
    metrics = policy.loss(batch).metrics
    expected = -(math.exp(-1) * math.log(1 / total) + math.exp(1) * math.log(2 / total)) / 2
    assert metrics["actor_loss"].item() == pytest.approx(expected)
    assert metrics["value_loss"].item() == pytest.approx((0.3 * 4 + 0.7 * 4) / 2)


@pytest.mark.parametrize(
    ("mask", "explore", "shares"),
    [([1, 1, 1], False, [0, 1, 0]), ([1, 0, 1], False, [0, 0, 1]), ([1, 1, 1], True, [1 / 8, 5 / 8, 2 / 8])],
)
def test_it_takes_the_likeliest_legal_action_or_draws_one(mask, explore, shares):
    policy, count = build_policy("iql", MASKED, model=LINEAR), 2000
    fix(policy.actor_network, ODDS)
    actor = policy.actor(dingen.Briefing([0] * count, range(count), explore=explore))
    actions = actor(np.tile([0, *mask], (count, 1)), np.zeros(count))
    assert (actions == [1, 2, 3]).mean(0) == pytest.approx(shares, abs=0.03)


def menu_config(tmp_path, invert=False, **settings):
    rng = np.random.default_rng(0)
    masks = rng.permuted(np.tile([1, 1, 0, 0], (1000, 1)), axis=1)
    actions = (rng.random(masks.shape) * masks).argmax(1)
    columns = {"observations": masks ^ invert, "actions": actions, "rewards": actions.astype(float)}
    np.savez(tmp_path / "menu.npz", **columns, timeouts=np.arange(1000) % 10 == 9)
    return {
        "env": {"type": "gym", "id": "Menu-v0"},
        "dataset": {"path": str(tmp_path / "menu.npz")},
        "policy": {"type": "iql", "discount": 0.5, "model": {"hidden_sizes": [32]}, **settings},
        "evaluator": {"episodes_per_task": 30},
        "pipeline": {"train_iter": 300, "eval_freq": 0},
    }


def test_it_learns_from_random_logs_and_goes_on_exploring_with_no_illegal_action(tmp_path):
    config = menu_config(tmp_path, learn={"learning_rate": 0.01}, critic_learning_rate=0.02)
    result = dingen.serial_pipeline(config | {"collector": {"type": "mixed", "offline_iter": 250}})
    # The better of two offers pays 7 / 3 on average, and either of them 1.5.
    assert (result.score, result.env_step) == (pytest.approx(70 / 3, abs=1), 200)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"invert": True}, "has 1000 actions that their mask forbids, the first at step 0 of"),
        ({"mask_columns": [0, 1]}, r"\[0, 1\], but there are 4 actions"),
        ({"mask_columns": [1, 2, 3, 4]}, "a column from 0 to 3"),
    ],
)
def test_a_wrong_mask_is_refused(settings, words, tmp_path):
    with pytest.raises(dingen.UserError, match=words):
        dingen.serial_pipeline(menu_config(tmp_path, **settings))


def test_the_critics_may_keep_their_rate_while_the_actors_falls():
    updates = build_policy("iql", learn={"schedule": "cosine"}, critic_schedule="constant").updates()
    assert {update.name: update.schedule for update in updates} == {"actor": None, "critic": "constant"}


def test_continuous_actions_take_no_mask():
    with pytest.raises(dingen.UserError, match="the actions are continuous"):
        build_policy("iql", mask_columns=[0])


@pytest.mark.parametrize(("discrete", "size"), [(None, 2), (True, 9)])
def test_several_columns_of_whole_numbers_are_amounts_unless_they_are_said_to_be_choices(discrete, size):
    actions, steps = np.random.default_rng(0).integers(3, size=(200, 2)), np.arange(200)
    np.savez(
        "two.npz",
        observations=steps[:, None] / 9,
        actions=actions,
        rewards=steps / 9,
        timeouts=steps % 10 == 9,
    )
    config = {"env": {"type": "logs", "discrete": discrete}, "dataset": {"path": "two.npz"}}
    result = dingen.serial_pipeline(config | {"policy": {"type": "iql"}}, train_iter=1)
    assert dingen.load_policy(result.run_dir).spec.action_size == size
