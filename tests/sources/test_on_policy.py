"""The `on_policy` collector, and what the loop does with its minibatches."""

import math
from contextlib import closing

import gymnasium
import numpy as np
import pytest
import torch

import dingen
from dingen.envs.endless import EndlessEnvs
from dingen.models.scalers import RunningMoments
from tests.support.files import metrics, same_weights, untimed_metrics
from tests.support.online import SMALL_DIFFUSION, collector_for, counting_config, counting_family
from tests.support.team import relay_family
from tests.support.toy import build_policy, toy_family


def counting(name="ppo", policy=None, collector=None, **options):
    """The critic's value is ten times the episode's step."""
    family = counting_family(**options)
    built = build_policy(name, family.spec, **policy or {})
    built.values = lambda observations, memory=None: 10 * observations[:, 0]
    return collector_for(built, family, **{"env_num": 1, "rollout_length": 7} | (collector or {}))


def test_a_time_limit_bootstraps_from_the_true_last_observation():
    played = counting().play(0)
    columns = {name: column[0].tolist() for name, column in played.columns.items()}
    assert columns["rewards"] == [1, 2, 3, 4, 5, 1, 2]
    assert columns["values"] == [0, 10, 20, 30, 40, 0, 10]
    assert columns["next_values"] == [10, 20, 30, 40, 50, 10, 20]
    assert (columns["ended"].index(True), any(columns["terminated"])) == (4, False)
    assert [value for name, value in played.metrics if name == "train_return"] == [15]


@pytest.mark.parametrize(("terminates_at", "last"), [(None, 5 + 0.1 * 50), (5, 5)])
def test_only_a_true_end_cuts_the_return_off(terminates_at, last):
    settings = {"advantage": {"discount": 0.1, "trace_decay": 0.0}, "scale_rewards": False}
    (batch,) = counting(policy=settings, collector={"epochs": 1}, terminates_at=terminates_at).batches(0)
    assert batch["returns"][batch["values"] == 40].tolist() == pytest.approx([last])


def test_a_chunk_sums_its_rewards_and_stops_with_its_episode():
    collector = counting("dppo", SMALL_DIFFUSION | {"replan_every": 3}, {"rollout_length": 3})
    columns = collector.play(0).columns
    assert columns["rewards"][0].tolist() == [6, 9, 6]
    assert columns["next_values"][0].tolist() == [30, 50, 30]
    assert (collector.steps_per_rollout, collector.iterations_for(9), collector.iterations_for(10)) == (
        9,
        1,
        2,
    )


def test_an_episode_goes_on_across_rollouts_and_its_whole_return_is_reported():
    collector = counting(collector={"rollout_length": 3})
    first, second = collector.play(0), collector.play(1)
    assert second.columns["rewards"][0].tolist() == [4, 5, 1]
    assert second.columns["starts"][0].tolist() == [False, False, True]
    assert ("train_return" in dict(first.metrics), dict(second.metrics)["train_return"]) == (False, 15)


@pytest.mark.parametrize("wrapper", [lambda env: env, gymnasium.wrappers.Autoreset])
@pytest.mark.parametrize("terminates_at", [None, 3])
def test_the_steps_are_those_of_gymnasiums_same_step_autoreset(wrapper, terminates_at, monkeypatch):
    family = counting_family(terminates_at=terminates_at)
    theirs = gymnasium.vector.SyncVectorEnv([family.make_env], autoreset_mode="SameStep")
    monkeypatch.setattr(family, "make_env", lambda task=(), make=family.make_env: wrapper(make(task)))
    ours, actions = EndlessEnvs(family, [0], [0]), np.zeros((1, 1), np.float32)
    marks = {ours.start()[0, 1]}
    theirs.reset(seed=0)
    for _ in range(15):
        outcome, (seen, rewards, terminated, truncated, info) = (
            ours.step(actions[:, None]),
            theirs.step(actions),
        )
        assert (outcome.rewards, outcome.terminated, outcome.ended) == (
            rewards,
            terminated,
            terminated | truncated,
        )
        assert outcome.observations[0, 0] == seen[0, 0]
        assert outcome.successors[0, 0] == info.get("final_obs", seen)[0][0]
        marks.add(outcome.observations[0, 1])
    assert len(marks) == 1 + 15 // (terminates_at or 5)


def test_rewards_are_divided_by_the_spread_of_the_discounted_return_so_far():
    settings = {"advantage": {"discount": 0.5, "trace_decay": 0.0}}
    collector = counting(policy=settings, collector={"rollout_length": 3, "epochs": 1})
    collector.batches(0)
    (batch,) = collector.batches(1)
    spread = np.std([1, 2.5, 4.25, 6.125, 8.0625, 1])
    assert batch["returns"][batch["values"] == 30].tolist() == pytest.approx([4 / spread + 0.5 * 40])


def test_running_moments_are_those_of_all_rows():
    moments, rows = RunningMoments((2,)), torch.randn(30, 2) * torch.tensor([3.0, 0.0]) + 1000
    for piece in rows.split([1, 20, 9]):
        moments.add(piece)
    assert moments.mean.tolist() == pytest.approx(rows.mean(0).tolist())
    assert moments.std().tolist() == pytest.approx([rows[:, 0].std(correction=0).item(), 1.0], rel=1e-4)


def test_each_epoch_has_every_decision_once_with_standardised_advantages():
    policy = build_policy("ppo", learn={"batch_size": 4})
    batches = list(collector_for(policy, env_num=2, rollout_length=7, epochs=2).batches(0))
    assert [len(batch["values"]) for batch in batches] == [5, 5, 4] * 2
    first, second = (torch.cat([b["log_probs"] for b in own]).tolist() for own in (batches[:3], batches[3:]))
    assert (sorted(first), len(set(first)), first == second) == (sorted(second), 14, False)
    assert torch.std_mean(batches[0]["advantages"]) == pytest.approx((1, 0), abs=1e-5)


def test_workers_give_the_steps_of_one_process():
    policy, rollouts = build_policy("dppo", **SMALL_DIFFUSION), []
    for workers in (0, 2):
        family = toy_family(wall=0.0)
        with closing(
            collector_for(policy, family, env_num=3, rollout_length=6, workers=workers)
        ) as collector:
            rollouts.append([collector.play(done).columns for done in range(2)])
    torch.testing.assert_close(*rollouts, rtol=0, atol=0)
    assert rollouts[0][0]["terminated"].any()


def test_env_step_ends_the_run_with_the_rollout_that_reaches_it():
    result = dingen.serial_pipeline(counting_config(), env_step=40)
    lines = metrics(result.run_dir)
    assert (result.train_iter, [line["env_step"] for line in lines]) == (3, [16, 32, 48])
    seconds = lines[2]["wall_seconds"] - lines[1]["wall_seconds"]
    assert lines[2]["steps_per_second"] * seconds == pytest.approx(16)


def test_a_resumed_run_makes_the_updates_that_the_whole_run_would(monkeypatch):
    """Resuming begins fresh episodes, so here all episodes are alike, and end with their rollout."""
    monkeypatch.setattr("dingen.envs.endless.derive_seed", lambda *_: 0)
    config = counting_config() | {"collector": {"env_num": 2, "rollout_length": 10}}
    whole = dingen.serial_pipeline(config, run_dir="whole")
    with pytest.raises(KeyboardInterrupt):
        dingen.serial_pipeline(config | {"hooks": {"mishap": {"at": 2}}}, run_dir="cut")
    resumed = dingen.serial_pipeline(config, run_dir="cut", resume=True)
    assert same_weights(whole.run_dir, resumed.run_dir)
    assert (untimed_metrics(resumed.run_dir), resumed.env_step) == (untimed_metrics(whole.run_dir), 100)


def test_a_reward_that_is_nan_ends_the_run_before_it_is_learned():
    with pytest.raises(dingen.TrainingError, match="rewards that are NaN or infinite in iteration 3"):
        dingen.serial_pipeline(counting_config(mishap="nan", after=20), run_dir="run")
    assert all(map(math.isfinite, (own.sum() for own in dingen.load_policy("run").state_dict().values())))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"collector": {"type": "replay"}}, "'ppo' learns from 'on_policy'"),
        ({"collector": {"type": "on_policy"}, "policy": {"type": "sac"}}, "'sac' learns from 'replay'"),
        ({"policy": {"type": "bc"}, "dataset": {"quality": "random"}}, "collector"),
        ({"policy": {"type": "ppo", "advantage": {"type": "gea"}}}, "Did you mean 'gae'"),
    ],
)
def test_parts_that_do_not_go_together_are_named(changes, message):
    with pytest.raises(dingen.UserError, match=message):
        dingen.serial_pipeline(counting_config() | changes)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("ppo", {}), ("sable", {"memory": True}), ("dppo", SMALL_DIFFUSION), ("dppo", {"loss_form": "pairs"})],
)
def test_a_stale_rollout_is_clipped_around_the_present_weights(name, settings):
    policy = build_policy(name, **settings, learn={"batch_size": 4, "micro_batch_size": 3})
    collector = collector_for(policy, env_num=2, rollout_length=4, epochs=1)
    played = collector.play(0)
    for parameter in policy.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    collector.played = played._replace(is_stale=True)
    batches = list(collector.batches(0))
    for batch in batches:
        expected = {name: batch[name] for name in ("log_probs", "values")}
        torch.testing.assert_close(policy.rescore(batch), expected, rtol=1e-4, atol=1e-4)
        assert not torch.allclose(batch["behaviour_log_probs"], batch["log_probs"])
    behaviour = torch.cat([batch["behaviour_log_probs"].flatten() for batch in batches])
    assert sorted(behaviour.tolist()) == sorted(played.columns["log_probs"].flatten().tolist())


def test_a_stale_rollout_bootstraps_from_the_present_critic():
    settings = {"advantage": {"discount": 1.0, "trace_decay": 0.0}, "scale_rewards": False}
    collector = counting(policy=settings, collector={"epochs": 1})
    collector.played = collector.play(0)._replace(is_stale=True)
    collector.policy.values = lambda observations: 110 * observations[:, 0]
    (batch,) = collector.batches(0)
    # Steps 1 to 4 and 6 see their successors. Steps 5 and 7 move the old 50 and 20 by 400 and 100.
    assert sorted(batch["returns"].tolist()) == sorted([111, 222, 333, 444, 5 + 450, 111, 2 + 120])


def test_each_agent_has_the_teams_reward_and_its_own_value():
    family = relay_family(agents=2)
    policy = build_policy("ppo", family.spec, advantage={"discount": 0.5}, scale_rewards=False)
    policy.values = lambda observations, memory=None: torch.tensor([[2.0, 10.0]])
    collector = collector_for(policy, family, env_num=1, rollout_length=1, epochs=1)
    collector.gather(0)
    reward = collector.played.columns["rewards"].item()
    assert next(collector.batches(0))["returns"].tolist() == [[reward + 1, reward + 5]]


def test_a_warm_up_that_fills_the_run_gets_a_warning(caplog):
    dingen.serial_pipeline(counting_config(), overrides={"policy.critic_warmup_iter": 5})
    assert "'actor' sits out the first 5 iterations, and the run has 5" in caplog.text


def test_a_length_on_the_command_line_replaces_the_configs_and_workers_may_change_on_resuming():
    assert dingen.serial_pipeline(counting_config(), env_step=100, run_dir="run").train_iter == 7
    overrides = {"collector.worker_timeout": 500}
    assert (
        dingen.serial_pipeline(run_dir="run", resume=True, train_iter=9, overrides=overrides).train_iter == 9
    )


def test_a_dataset_that_an_online_run_would_not_learn_from_gets_a_warning(caplog):
    dingen.serial_pipeline(counting_config() | {"dataset": {"path": "logs.csv"}}, train_iter=1)
    assert "dataset.path is not learned from" in caplog.text
