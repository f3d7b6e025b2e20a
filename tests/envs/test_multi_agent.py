"""The multi-agent protocol, and its PettingZoo adapter."""

import numpy as np
import pytest
import torch

import dingen
from dingen.config.validate import validate_section
from dingen.models.team import Team
from dingen.tasks.control.petting_zoo import ParallelEnvAdapter
from tests.support.online import collector_for
from tests.support.team import Unlike, relay_config, relay_family
from tests.support.toy import build_policy


def test_the_step_count_rises_and_is_zero_exactly_where_an_episode_starts():
    family = relay_family(hazard=0.3)
    collector = collector_for(build_policy("ppo", family.spec), family, env_num=4, rollout_length=7)
    rollouts = [collector.play(done).columns for done in range(3)]
    seen, starts, ended, terminated = (
        torch.cat([own[key] for own in rollouts], 1)
        for key in ("observations", "starts", "ended", "terminated")
    )
    counts = Team(family.spec).step_counts(seen)
    assert torch.equal(counts[:, 1:], (counts[:, :-1] + 1) * ~ended[:, :-1])
    assert torch.equal(counts == 0, starts)
    assert (counts.max(), terminated.any(), (ended & ~terminated).any()) == (3, True, True)


@pytest.mark.parametrize(
    ("method", "answer", "message"),
    [
        ("legal_actions", [[1, 0, 0], [0, 0, 0], [1, 1, 1]], "leaves agent 1 no legal action at step 0"),
        ("legal_actions", [1, 1, 1], r"action_mask of shape \(3,\), and not \(3, 3\)"),
        ("begin", np.zeros((2, 2)), r"observations of shape \(2, 2\), and not \(3, 2\)"),
    ],
)
def test_a_mask_or_an_observation_that_cannot_be_right_is_named(method, answer, message):
    env = relay_family().make_env(())
    setattr(env, method, lambda *_: answer)
    with pytest.raises(dingen.UserError, match=message):
        env.reset(seed=0)


def test_a_policy_for_one_agent_and_a_dataset_are_refused(cli):
    with pytest.raises(dingen.UserError, match="'sac' is for one agent, but the env has 3"):
        dingen.serial_pipeline(relay_config() | {"policy": {"type": "sac"}, "collector": None})
    outcome = cli("-m", "collect", "-c", "lbf_5x5_sable", "--run-dir", "data", "-o", "dataset.quality=random")
    assert (outcome.exit_code, "has several agents" in outcome.stderr) == (2, True)


@pytest.mark.parametrize("terminates", [False, True])
def test_unlike_agents_are_padded_and_masked_and_may_leave_early(terminates):
    env = ParallelEnvAdapter(Unlike(terminates=terminates))
    seen, _ = env.reset(seed=0)
    assert seen["observations"].tolist() == [[0, 1, 0], [0, 0, 0]]
    assert seen["action_mask"].tolist() == [[0, 1, 0, 0], [1, 0, 1, 1]]
    seen, *outcome = env.step([1, 3])
    assert (outcome, seen["action_mask"][0].tolist()) == ([9, False, False, {}], [1, 0, 0, 0])
    seen, *outcome = env.step([0, 2])
    assert (outcome[0], seen["observations"].tolist(), seen["step_count"]) == (2, [[0] * 3, [2] * 3], 2)
    assert env.step([0, 0])[2:4] == (terminates, not terminates)


def test_continuous_actions_span_each_agents_own_bounds():
    env = ParallelEnvAdapter(Unlike(continuous=True))
    env.reset(seed=0)
    assert env.step(np.array([[0.5, 9, 9, 9], [-1, 0, 1, 1]]))[1] == 2 + (0 + 5 + 10 + 10)


def test_a_module_with_parallel_env_trains():
    config = relay_config() | {"env": {"type": "pettingzoo", "id": "tests.support.team"}}
    result = dingen.serial_pipeline(config, train_iter=6)
    assert result.score == 6 + 3 * 3


def test_the_adapter_gives_what_the_real_env_does():
    settings = {"type": "pettingzoo", "id": "mpe/simple_speaker_listener-v4"}
    family = dingen.ENV_REGISTRY.build(validate_section("env", settings))
    ours, theirs = family.make_env(), family.make_parallel_env()
    assert (family.spec.agents, family.spec.episode_length, family.spec.feature_shape) == (2, 25, (11,))
    assert ours.reset(seed=3)[0]["action_mask"].sum(1).tolist() == [3, 5]
    theirs.reset(seed=3)
    seen, reward, *_ = ours.step([2, 4])
    expected, rewards, *_ = theirs.step({"speaker_0": 2, "listener_0": 4})
    assert (seen["observations"][1].tolist(), reward) == (
        expected["listener_0"].tolist(),
        sum(rewards.values()),
    )


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({}, "env.id is missing"),
        ({"id": "mpe/simple_spred-v4"}, "env.id is 'mpe/simple_spred-v4'"),
        ({"id": "some.module"}, "list that in env.import_names"),
        ({"id": "mpe/simple_spread-v4", "options": {"agents": 2}}, "env.options do not suit"),
    ],
)
def test_a_pettingzoo_env_that_cannot_be_made_is_named(env, message):
    with pytest.raises(dingen.UserError, match=message):
        dingen.serial_pipeline(relay_config() | {"env": {"type": "pettingzoo", **env}})
