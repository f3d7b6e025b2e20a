"""The `logs` env and its evaluator."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import dingen
from dingen.config.validate import validate_section
from dingen.data.formats import native
from dingen.tasks.episodes.generate import Order, behaviour_data
from dingen.tasks.logs.action_error import replay
from tests.cli.test_bad_input import assert_refused
from tests.support.files import same_weights
from tests.support.toy import build_policy, marked_episode, marked_store, toy_config, toy_family

LOGS = {"env.type": "logs", "dataset.path": "logs"}


def write_logs(episodes=None, name="logs"):
    episodes = episodes or behaviour_data(toy_family(), "expert", Order(6, 0, 0))
    native.write(dingen.EpisodeStore.from_episodes(list(episodes)), Path(name))


def episode_of(actions, **others):
    steps = len(actions)
    return dingen.Episode(np.zeros((steps, 2)), np.c_[actions], np.zeros(steps), 2, **others)


def test_the_error_by_hand():
    """The first episode is the demonstration. The policy always answers 1."""
    data = dingen.EpisodeStore.from_episodes([episode_of([0, -2]), episode_of([1, 2, -1]), episode_of([0])])
    settings = validate_section("evaluator", {"type": "action_error"})
    policy, shown = build_policy("prompt_dt"), []

    def actor(briefing):
        shown.extend(briefing.demonstrations)
        return dingen.StatelessActor(policy.device, lambda seen: torch.ones(len(seen), 1))

    policy.actor = actor
    evaluation = dingen.EVALUATOR_REGISTRY.build(settings, toy_family(), [2], data).evaluate(policy, 0)
    assert evaluation.score == -(0 + 1 + 4 + 1) / 4
    assert evaluation.table[0]["error of the mean action"] == (4 + 9 + 0 + 1) / 4
    assert [episode.actions.tolist() for episode in shown] == [[[0], [-2]]]


def test_unit_actions_are_compared_in_the_envs_units():
    data = dingen.EpisodeStore.from_episodes([episode_of([0.25]), episode_of([0.5, 1])])
    settings = validate_section("evaluator", {"type": "action_error"})
    policy = build_policy("bc", unit_actions=True)
    policy.decide = lambda seen: torch.ones(len(seen), 1)
    evaluation = dingen.EVALUATOR_REGISTRY.build(settings, toy_family(), [2], data).evaluate(policy, 0)
    # The bounds are ±2, so the env was given 0.5, and then 1 and 2.
    assert evaluation.score == -(0 + 1) / 2
    assert evaluation.table[0]["error of the mean action"] == (0.25 + 2.25) / 2


@pytest.mark.parametrize("name", ["action_error", "fqe"])
def test_actions_in_the_envs_units_are_not_stretched_again(name):
    data = dingen.EpisodeStore.from_episodes([episode_of([0.5]), episode_of([1, 2])])
    evaluator = dingen.EVALUATOR_REGISTRY.build(
        validate_section("evaluator", {"type": name}), toy_family(), [2], data
    )
    with pytest.raises(dingen.UserError, match="unit_actions is set, but the logged actions reach 2"):
        evaluator.check(build_policy("bc", unit_actions=True))


def test_a_replay_gives_the_actions_that_training_computes_from_the_logged_past():
    episode, policy = marked_episode(0, 0, length=4), build_policy("prompt_dt", use_prompt=False).eval()
    policy.best_training_return.fill_(episode.rewards.sum())
    batch = {
        "observations": episode.observations.astype(np.float32),
        "actions": episode.actions.astype(np.float32),
        "returns_to_go": np.array([10, 9, 7, 4], dtype=np.float32),
        "timesteps": np.arange(4),
        "mask": np.ones(4, dtype=bool),
    }
    with torch.no_grad():
        features = policy.features({key: torch.as_tensor(rows)[None] for key, rows in batch.items()})
        expected = policy.action_scaler.restore(policy.head.act(features[0]))
        assert replay(policy.actor(dingen.Briefing([0], [0])), [episode], policy.spec) == pytest.approx(
            expected, abs=1e-5
        )


@pytest.mark.parametrize(
    "policy",
    [
        toy_config()["policy"],
        {
            "type": "metadiffuser",
            "model": {"width": 32},
            "context_length": 3,
            "learn": {"learning_rate": 5e-3},
        },
    ],
    ids=lambda policy: policy["type"],
)
def test_it_learns_from_logs_alone_and_the_run_can_be_scored_again_and_loaded(policy, cli):
    write_logs()
    result = dingen.serial_pipeline(toy_config() | {"policy": policy}, overrides=LOGS, train_iter=700)
    assert (result.scored_on, list(result.per_task)) == ("held-out tasks", [2, 7])
    assert -result.score < np.mean([row["error of the mean action"] for row in result.table]) / 2
    assert f"{result.score:.2f}"[:4] in cli("-m", "eval", "--run-dir", result.run_dir).output
    assert dingen.load_policy(result.run_dir).spec.observation_shape == (2,)


def test_held_out_logs_set_no_bound_no_length_and_no_weight(train):
    episodes = list(marked_store(tasks=[3, 10, 11, 40, 41]))
    write_logs(episodes)
    longer = [replace(marked_episode(11, n, length=20), actions=np.full((20, 1), 9.0)) for n in range(2)]
    write_logs([episode for episode in episodes if episode.task != 11] + longer, "altered")
    clean, altered = train("a", LOGS), train("b", LOGS | {"dataset.path": "altered"})
    assert list(clean.per_task) == [11]
    assert same_weights(clean.run_dir, altered.run_dir)
    assert dingen.load_policy(clean.run_dir).spec == dingen.load_policy(altered.run_dir).spec


@pytest.mark.parametrize(
    ("store", "override", "words"),
    [
        (marked_store(), "dataset.path=null", ["no simulator", "dataset.path"]),
        (marked_store(), "evaluator.type=meta", ["no simulator", "action_error"]),
        (marked_store(), "evaluator.type=finetune", ["no simulator", "action_error"]),
        (marked_store(), "evaluator.context=own", ["evaluator.context", "plays no episode"]),
        (marked_store(), "evaluator.context=medium", ["no simulator", "medium"]),
        (marked_store(), "env.action_low=[0, 0]", ["env.action_low", "2 entries"]),
        (marked_store(), "env.action_low=5", ["env.action_low", "above"]),
        (marked_store(tasks=[1, 5, 9]), "env.test_tasks=[2]", ["env.test_tasks", "[1, 5, 9]"]),
        (marked_store(tasks=[4]), "seed=0", ["only task 4", "Add episodes"]),
        (marked_store(lengths=[5], prompts=0), "seed=0", ["only one episode", "[2, 7]"]),
    ],
)
def test_what_logs_cannot_do_is_refused(cli, toy_file, store, override, words):
    write_logs(store)
    settings = ["-o", "env.type=logs", "-o", "dataset.path=logs", "-o", override]
    assert_refused(cli("-m", "serial_pipeline", "-c", toy_file, *settings), *words)


def test_a_run_on_logs_is_later_scored_in_a_simulator_by_its_return(cli):
    pendulum = {"env.episode_length": 5, "dataset": {"quality": "random", "episodes_per_task": 10}}
    words = [word for key, value in pendulum.items() for word in ("-o", f"{key}={json.dumps(value)}")]
    assert cli("-m", "collect", "-c", "pendulum_bc", *words, "--run-dir", "logs").exit_code == 0
    config = {"env": {"type": "logs"}, "dataset": {"path": "logs"}, "policy": {"type": "bc"}}
    result = dingen.serial_pipeline(config, train_iter=2, run_dir="run")
    assert (result.scored_on, "task" in result.table[0]) == ("held-out episodes", False)
    simulator = ["-m", "eval", "--run-dir", "run", "-o", "env.type=gym", "-o", "env.id=Pendulum-v1"]
    played, replayed = cli(*simulator), cli(*simulator, "-o", "evaluator.type=action_error")
    assert re.search(r"return.*Score on fresh episodes: -\d{3,4}\.", played.stdout, re.DOTALL)
    assert re.search(r"action error.*Score on seen episodes: -\d\.", replayed.stdout, re.DOTALL)
    assert "logs (action error)" in cli("report", "run").stdout


def test_a_key_of_the_old_type_says_how_to_start_the_section_afresh(cli):
    words = ["-m", "serial_pipeline", "-c", "cheetah_vel_prompt_dt_speeds", "-o", "policy.type=bc"]
    assert_refused(cli(*words), "is a setting of 'prompt_dt'", "-o policy=null")
