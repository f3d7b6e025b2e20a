"""What a policy is shown of its task at test time."""

from pathlib import Path

import numpy as np
import pytest

import dingen
from dingen.modes.assembly import assemble
from dingen.modes.launch import plan
from tests.support.files import pickled_episode, write_pickle, write_prompt_files
from tests.support.toy import toy_config

POLICIES = {
    "prompt_dt": {"type": "prompt_dt"},
    "metadiffuser": {"type": "metadiffuser", "model": {"width": 8}},
}


def assembled(overrides, policy="prompt_dt", to_train=False):
    (job,) = plan("serial_pipeline", toy_config() | {"policy": POLICIES[policy]}, [], overrides, None, False)
    return assemble(job.config, to_train)


def briefings_of(overrides, policy="prompt_dt"):
    assembly, given = assembled(overrides, policy), []
    actor = assembly.policy.actor
    assembly.policy.actor = lambda briefing: given.append(briefing) or actor(briefing)
    return assembly.evaluate(), given


@pytest.mark.parametrize("policy", POLICIES)
def test_the_context_has_the_quality_asked_for(policy):
    shown = {
        context: briefings_of({"evaluator.context": context}, policy)[1][0].demonstrations
        for context in ("dataset", "expert", "medium", "random")
    }
    returns = [store.returns.mean() for store in shown.values()]
    assert returns[0] == returns[1] > returns[2] > returns[3]
    assert all(store.tasks == [2, 7] for store in shown.values())


@pytest.mark.parametrize("policy", POLICIES)
def test_with_its_own_first_episode_it_needs_no_data_and_that_episode_is_not_scored(policy):
    evaluation, (first, second) = briefings_of({"evaluator.context": "own", "dataset.path": "absent"}, policy)
    assert first.demonstrations is None
    assert not set(first.seeds) & set(second.seeds)
    assert second.tasks == second.demonstrations.task_ids.tolist() == [0, 1, 2, 3]
    goals = np.linspace(-1, 1, 10)[[2, 2, 7, 7]]
    for episode, goal in zip(second.demonstrations, goals, strict=True):
        assert episode.rewards[-1] == pytest.approx(-abs(episode.final_observation[0] - goal), abs=1e-5)
    assert evaluation.table[1]["first episode"] == pytest.approx(second.demonstrations.returns[2:].mean())
    assert evaluation.table[1]["first episode"] != evaluation.per_task[7]


def test_the_wrong_task_control_gives_each_task_anothers_context():
    _, (briefing,) = briefings_of({"evaluator.wrong_task": True, "env.test_tasks": [1, 4, 8]})
    assert briefing.tasks == [8, 8, 1, 1, 4, 4]


def test_a_folders_own_files_of_that_quality_come_first():
    folder = write_prompt_files(Path("data"))
    for task in (2, 7):
        write_pickle(folder / f"toy-{task}-prompt-medium.pkl", [pickled_episode(length=5)])
    lengths = {
        context: set(assembled({"dataset.path": "data", "evaluator.context": context}).evaluator.data.lengths)
        for context in ("medium", "random")
    }
    assert lengths == {"medium": {5}, "random": {12}}


def test_further_qualities_join_the_demonstrations_of_training_tasks_alone():
    assembly, seen = assembled({"dataset.further_prompt_qualities": ["medium", "random"]}, to_train=True), []
    assembly.policy.fit_statistics = seen.append
    assembly.feed(fit_statistics=True)
    assert seen[0].demonstrations.tasks == [0, 1, 3, 4, 5, 6, 8, 9]
    assert (
        len(seen[0].episodes),
        len(seen[0].demonstrations),
        len(assembly.evaluator.data.demonstrations(2)),
    ) == (48, 48, 2)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"evaluator.context": "random", "policy.use_prompt": False}, "shown no demonstration"),
        ({"evaluator.wrong_task": True, "env.test_tasks": [2]}, "two or more"),
    ],
)
def test_a_context_that_would_mean_nothing_is_refused(overrides, words):
    with pytest.raises(dingen.UserError, match=words):
        assembled(overrides)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_users_loop_can_start_with_no_demonstration(policy):
    trained = assembled({}, policy).policy
    trained.reset([])
    assert np.isfinite(trained.act([0.0, 0.0])).all()
