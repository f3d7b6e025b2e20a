from collections import Counter

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import dingen
from dizoo.recipes import plain_prompt_dt
from tests.support.toy import build_policy, marked_store

TRAINING_TASKS = (0, 1, 3, 4)


def prepared(store=None, **settings):
    """A policy whose random weights are large enough for every input to matter."""
    torch.manual_seed(0)
    small = {"context_length": 4, "prompt_length": 3, "model": {"width": 16}}
    policy = build_policy("prompt_dt", **plain_prompt_dt().policy | small | settings)
    data = dingen.TrainingData.of(store or marked_store(), TRAINING_TASKS)
    policy.observation_scaler.fit(data.episodes.observations)
    policy.fit_statistics(data)
    for parameter in policy.parameters():
        if parameter.dim() == 2:
            parameter.data.normal_(std=0.3)
    return policy.eval(), policy.sampler(data)


def predicted(policy, batch):
    return policy.action_scaler.restore(policy.head.act(policy.features(batch)))


def test_a_batch_has_the_documented_keys_and_shapes():
    _, sample = prepared(prompt_segments=2)
    trailing = {
        "observations": (2,),
        "actions": (1,),
        "rewards": (),
        "returns_to_go": (),
        "timesteps": (),
        "mask": (),
    }
    expected = {
        prefix + key: (8, steps, *shape)
        for prefix, steps in (("", 4), ("prompt_", 6))
        for key, shape in trailing.items()
    }
    assert {key: tuple(value.shape) for key, value in sample(8).items()} == expected


def test_observation_scale_applies_to_the_history_and_the_prompt_alike():
    (plain, sample), (scaled, _) = prepared(), prepared(observation_scale=0.25)
    batch = sample(8)
    for prefix in ("", "prompt_"):
        assert_close(scaled.segment(batch, prefix).states, plain.segment(batch, prefix).states / 4)


def test_each_sample_has_its_own_prompt_from_its_own_tasks_demonstrations():
    batch = prepared(prompt_segments=2)[1](400)
    history, prompt = batch["observations"][:, -1, 0].long(), batch["prompt_observations"][..., 0].long()
    assert Counter((history // 100).tolist()) == dict.fromkeys(TRAINING_TASKS, 100)
    assert (prompt // 100 == history[:, None] // 100).all()
    assert set((prompt % 100).flatten().tolist()) == {50, 51}
    assert set((history % 100).tolist()) == {0, 1}
    assert torch.equal(batch["prompt_timesteps"], batch["prompt_observations"][..., 1].long())
    assert (batch["prompt_timesteps"][:, 0] != batch["prompt_timesteps"][:, 3]).any()


def test_prompts_start_anywhere_with_the_tail_as_an_option():
    assert set(prepared()[1](400)["prompt_timesteps"][:, 0].tolist()) == set(range(10))
    assert set(prepared(prompt_start="tail")[1](50)["prompt_timesteps"][:, 0].tolist()) == {9}


def test_returns_are_scaled_once_in_history_and_prompt_alike():
    policy, sample = prepared(return_scale=500)
    batch = sample(8)
    for prefix in ("", "prompt_"):
        segment = policy.segment(batch, prefix)
        # Rewards are 1 to 12, so from step t on they add up to 78 - t(t + 1)/2.
        assert_close(segment.returns, (78 - segment.timesteps * (segment.timesteps + 1) / 2) / 500)
    assert prepared()[0].return_scale == 78


def test_the_loss_is_the_mean_squared_error_over_real_history_steps():
    policy, sample = prepared()
    batch = sample(32)
    actions = predicted(policy, batch)
    errors = [
        ((actions[b, k] - batch["actions"][b, k]) / 2).square().item() for b, k in batch["mask"].nonzero()
    ]
    loss = policy.loss(batch)
    assert loss.count == len(errors) < 32 * 4
    assert loss.total.item() == pytest.approx(sum(errors), rel=1e-5)


@pytest.mark.parametrize("head", ["squared_error", "mixture"])
@pytest.mark.parametrize("junk", [1e6, float("nan")])
def test_junk_in_padding_changes_no_loss_and_no_gradient(head, junk):
    policy, sample = prepared(marked_store(lengths=(2, 12), prompts=0), head=head)
    batch = sample(64)
    spoiled = {key: value.clone() for key, value in batch.items()}
    for prefix in ("", "prompt_"):
        padding = ~batch[prefix + "mask"]
        assert padding.any()
        spoiled[prefix + "timesteps"][padding] = 999
        for key in ("observations", "actions", "returns_to_go"):
            spoiled[prefix + key][padding] = junk
    totals = [policy.train().loss(each).total for each in (batch, spoiled)]
    assert_close(*totals)
    assert_close(*(torch.autograd.grad(total, list(policy.parameters())) for total in totals))


def test_windows_that_share_a_prompt_give_what_each_would_give_alone():
    policy, sample = prepared(windows_per_prompt=3)
    batch = sample(5)
    assert (batch["observations"][..., 0] // 100 == batch["prompt_observations"][:, :1, 0] // 100).all()
    alone = [
        batch
        | {key: rows[:, start : start + 4] for key, rows in batch.items() if not key.startswith("prompt_")}
        for start in (0, 4, 8)
    ]
    outputs = policy.features(batch), torch.cat([policy.features(each) for each in alone], dim=1)
    assert_close(*outputs, atol=1e-4, rtol=0)
    weights, direction = policy.model.prompt_embedding.states.weight, torch.randn_like(outputs[0])
    assert_close(*(torch.autograd.grad(each, weights, direction) for each in outputs), atol=1e-3, rtol=1e-3)


def test_a_prompt_cut_to_some_columns_shows_nothing_else():
    policy, sample = prepared(prompt_columns=[1])
    batch = sample(4)
    hidden = {key: batch[key] + 1 for key in ("prompt_actions", "prompt_returns_to_go")}
    hidden["prompt_observations"] = batch["prompt_observations"] + torch.tensor([99.0, 0.0])
    assert torch.equal(predicted(policy, batch | hidden), predicted(policy, batch))
    shown = {"prompt_observations": batch["prompt_observations"] + torch.tensor([0.0, 1.0])}
    assert not torch.equal(predicted(policy, batch | shown), predicted(policy, batch))
    with pytest.raises(dingen.UserError, match=r"policy\.prompt_columns.*sees: \[0\]"):
        prepared(prompt_columns=[1], ignore_columns=[1])


def test_the_lookahead_adds_the_error_of_the_later_states_that_exist():
    policy = build_policy(
        "prompt_dt",
        head="squared_error",
        use_prompt=False,
        context_length=1,
        lookahead=2,
        lookahead_weight=3,
        ignore_columns=[0],
    )
    for parameter in (*policy.future_head.parameters(), *policy.head.parameters()):
        parameter.data.zero_()
    windows = dingen.Windows(marked_store([0], lengths=(4,), prompts=0), 1, policy.device, lookahead=2)
    batch = windows.draw(torch.zeros(4, dtype=torch.int64), torch.arange(4)) | {
        "actions": torch.zeros(4, 1, 1)
    }
    # Column 1 is the step, so steps 0 to 3 look ahead to (1, 2), (2, 3), (3) and nothing.
    assert policy.loss(batch).total.item() == pytest.approx(3 * ((1 + 4) + (4 + 9) + 9) / 2)


def test_an_action_depends_on_nothing_that_comes_after_its_state():
    policy, sample = prepared()
    batch = {key: value[:1] for key, value in sample(1).items()} | {
        "mask": torch.ones(1, 4, dtype=torch.bool)
    }
    before = predicted(policy, batch)[0, :, 0]
    for key, first_changed in (("returns_to_go", 1), ("observations", 1), ("actions", 2)):
        changed = batch | {key: batch[key].clone()}
        changed[key][0, 1] += 20 if key == "returns_to_go" else 1
        moved = (predicted(policy, changed)[0, :, 0] != before).tolist()
        assert moved == [step >= first_changed for step in range(4)]


@pytest.mark.parametrize("prompt_length", [1, 4, 11, 21])
def test_a_samples_output_is_independent_of_its_batch_and_uses_its_whole_prompt(prompt_length):
    policy, sample = prepared(marked_store(lengths=(30,), prompts=0), prompt_length=prompt_length)
    batch = sample(6)
    alone = {key: value[2:3] for key, value in batch.items()}
    assert_close(predicted(policy, batch)[2:3], predicted(policy, alone), atol=1e-5, rtol=0)
    changed = alone | {"prompt_returns_to_go": alone["prompt_returns_to_go"].clone()}
    changed["prompt_returns_to_go"][0, -1] += 500
    assert not torch.equal(predicted(policy, changed), predicted(policy, alone))


@pytest.mark.parametrize("settings", [{}, {"use_prompt": False}, {"head": "mixture"}, {"context_length": 1}])
def test_acting_rebuilds_the_training_inputs_and_gives_the_training_output(settings):
    """Steps 0 to 11 include 0, K - 1, K and K + 1. The episode is the actor's own, logged as it plays."""
    policy, _ = prepared(return_scale=500, target_return=78, **settings)
    logged = marked_store([3])[0]
    actor = policy.actor(dingen.Briefing([3], [0], marked_store([3]).demonstrations(3)))
    rewards = np.r_[0, logged.rewards]
    actions, inputs = [], []
    for step in range(12):
        actions.append(actor(logged.observations[step : step + 1], rewards[step : step + 1])[0])
        inputs.append(policy.segment(actor.history))
    store = dingen.EpisodeStore.from_episodes(
        [dingen.Episode(logged.observations, np.array(actions), logged.rewards)]
    )
    for step in range(12):
        length = min(step + 1, policy.config.context_length)
        window = dingen.Windows(store, length, policy.device).draw(
            torch.tensor([0]), torch.tensor([step + 1 - length])
        )
        assert inputs[step].mask.sum() == length
        assert_close([rows[:, -length:] for rows in inputs[step]], list(policy.segment(window)))
        assert predicted(policy, window | actor.prompts)[0, -1].item() == pytest.approx(
            actions[step][0], abs=1e-5
        )


def test_resetting_one_environment_is_a_fresh_start_and_leaves_the_other_alone():
    policy, _ = prepared()
    briefing = dingen.Briefing([2, 7], [0, 1], marked_store().demonstrations(2, 7))
    partly_reset, untouched, fresh = (policy.actor(briefing) for _ in range(3))
    rng = np.random.default_rng(0)
    for step in range(9):
        observations, rewards = rng.normal(size=(2, 2)), rng.normal(size=2) * 50
        if step == 5:
            partly_reset.reset(torch.tensor([True, False]))
        actions = partly_reset(observations, rewards)
        assert actions[1] == pytest.approx(untouched(observations, rewards)[1], abs=1e-5)
        if step >= 5:
            assert actions[0] == pytest.approx(fresh(observations, rewards * (step > 5))[0], abs=1e-5)


def test_a_prompt_follows_its_task_id_and_seed_and_not_its_place_in_the_batch():
    policy, _ = prepared()
    demonstrations = marked_store().demonstrations(2, 7)
    prompts = policy.actor(dingen.Briefing([7, 2] * 10, range(20), demonstrations)).prompts[
        "prompt_observations"
    ]
    assert (prompts[:, 0, 0] // 100).tolist() == [7, 2] * 10
    assert len(prompts[::2].unique(dim=0)) > 5
    alone = policy.actor(dingen.Briefing([2], [3], demonstrations.demonstrations(2)))
    assert torch.equal(alone.prompts["prompt_observations"][0], prompts[3])


def test_the_target_return_by_default_is_the_best_demonstrated():
    demonstrations = marked_store([2], lengths=(3, 4), prompts=0)
    for settings, target in (({}, 10), ({"use_prompt": False}, 78), ({"target_return": 0}, 0)):
        policy, _ = prepared(**settings)
        actor = policy.actor(
            dingen.Briefing([2], [0], demonstrations if policy.needs_demonstrations else None)
        )
        actor(np.zeros((1, 2)), np.zeros(1))
        assert actor.history["returns_to_go"][0, -1] == target


def test_a_nudge_to_a_constant_column_barely_moves_the_action(train):
    policy, episode = dingen.load_policy(train().run_dir), marked_store([0], prompts=0)[0]
    actions = []
    for nudge in (0, 1e-4):
        policy.reset(episode)
        actions.append(policy.act([0.1, nudge]))
    assert abs(actions[0] - actions[1]) < 1e-3


@pytest.mark.parametrize("head", ["squared_error", pytest.param("mixture", marks=pytest.mark.slow)])
def test_it_solves_held_out_tasks_through_the_prompt(train, head):
    settings = {"policy": plain_prompt_dt().policy, "policy.learn.learning_rate": 3e-3}
    settings |= {"policy.head": head, "policy.model.width": 32, "policy.context_length": 1}
    settings |= {"policy.windows_per_prompt": 4, "policy.return_noise": 1.0}
    settings |= {"policy.learn": {"batch_size": 32, "schedule": "cosine", "max_grad_norm": 1.0}}
    prompted = train("prompted", settings, train_iter=500)
    blind = train("blind", settings | {"policy.use_prompt": False}, train_iter=200)
    # Standing still earns about -6.7, and the demonstrations -0.4.
    assert prompted.initial_score < -5
    assert prompted.score > -1.5
    assert blind.score < -5


def test_a_state_carries_the_reward_that_led_to_it_within_its_own_window():
    policy, sample = prepared(use_rewards=True, windows_per_prompt=2, prompt_segments=2)
    batch = sample(32)
    for prefix, length in (("", 4), ("prompt_", 3)):
        rewards, is_known = policy.segment(batch, prefix).states[..., -2:].unbind(-1)
        # The reward of a marked step is its number plus 1, which is the next step's number.
        raw, known = policy.reward_scaler.restore(rewards), is_known.bool()
        assert_close(raw[known], batch[prefix + "timesteps"][known].float())
        real = batch[prefix + "mask"].unflatten(1, (2, length)).sum(2)
        assert torch.equal(known.unflatten(1, (2, length)).sum(2), real - 1)


def test_some_prompts_are_dropped_and_some_come_from_any_episode():
    batch = prepared(prompt_dropout=0.25, any_prompt_share=0.5)[1](2000)
    assert (~batch["prompt_mask"].any(1)).float().mean() == pytest.approx(0.25, abs=0.04)
    assert (batch["prompt_observations"][:, 0, 0] % 100 < 50).float().mean() == pytest.approx(0.5, abs=0.04)


def test_with_no_demonstration_its_prompt_is_from_its_own_best_episode():
    actor = prepared(prompt_dropout=0.1)[0].actor(dingen.Briefing([0, 1], [0, 1]))
    for episode, last_reward in enumerate([1.0, 5.0, 2.0]):
        actor(np.full((2, 2), episode), np.zeros(2))
        actor.end_episode(torch.tensor([True, False]), torch.zeros(2, 2), torch.full((2,), last_reward))
    assert actor.prompts["prompt_mask"].tolist() == [[False, False, True], [False] * 3]
    assert [actor.prompts[f"prompt_{key}"][0, -1].max() for key in ("observations", "returns_to_go")] == [
        1,
        5,
    ]
