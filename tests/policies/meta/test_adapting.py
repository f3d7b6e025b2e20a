"""What belief, MetaDiffuser and Prompt-DT learn from poor logs, and how they take odd ones."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import dingen
from tests.support.adapting import SMALL, adapting_config
from tests.support.toy import build_policy
from tests.tasks.control.test_adaptation import scored_again, toy_logs


def logged(run, key="logs"):
    return np.mean([row[key] for row in run.table])


@pytest.mark.parametrize("name", ["belief", "metadiffuser"])
def test_it_solves_new_goals_with_no_demonstration_and_only_by_their_rewards(name):
    # Mirrored goals would earn the same rewards, and shuffling those would change nothing.
    run = dingen.serial_pipeline(adapting_config(name), overrides={"env.test_tasks": [1, 6]}, train_iter=900)
    # Standing still earns -6.7.
    assert run.score > -2
    # Two trials that swap rewards may in the end settle on their goals by chance, so all episodes count.
    shuffled = scored_again(run, **{"evaluator.shuffle_rewards": True})
    assert np.mean(shuffled.by_episode) < min(np.mean(run.by_episode) - 1, -3)
    assert scored_again(run, **{"evaluator.type": "meta"}).score > -2


def test_prompt_dt_passes_mixed_logs_when_shown_its_task_and_gains_from_its_own_episodes_when_not():
    run = dingen.serial_pipeline(
        adapting_config("prompt_dt"), overrides={"env.test_tasks": [1, 6]}, train_iter=900
    )
    assert scored_again(run, **{"evaluator.type": "meta"}).score > logged(run) + 1
    # With no demonstration it stays below the logs on a family of goals, as docs/adaptation.md says.
    assert run.score > run.by_episode[0] + 5


@pytest.mark.parametrize("name", SMALL)
def test_a_column_that_marks_the_task_is_hidden_unless_that_is_turned_off(name):
    marks = np.random.default_rng(0).normal(size=10)
    logs = [replace(e, observations=e.observations + np.array([0, marks[e.task]])) for e in toy_logs()]
    data = dingen.TrainingData.of(dingen.EpisodeStore.from_episodes(logs), tuple(range(10)))
    for hides in (True, False):
        policy = build_policy(name, hide_task_marks=hides)
        policy.observation_scaler.fit(data.episodes.observations)
        policy.fit_statistics(data)
        assert (policy.states(torch.tensor([9.0, 9.0])) == 0).tolist() == [False, hides]


@pytest.mark.parametrize("name", ["belief", "metadiffuser"])
def test_it_infers_dynamics(name):
    run = dingen.serial_pipeline(adapting_config(name, env="geared"), train_iter=1300)
    # The best is -0.8, and a policy that guesses the gear earns about -20.
    assert run.score > -5


def test_belief_passes_the_best_of_random_logs():
    run = dingen.serial_pipeline(adapting_config("belief", "random"), train_iter=900)
    assert run.score > logged(run, "best of logs") + 0.5


def test_the_guide_lifts_metadiffuser_above_random_logs():
    config = adapting_config("metadiffuser", "random", return_margin=None)
    run = dingen.serial_pipeline(config, train_iter=900)
    unguided = scored_again(run, **{"policy.guide.reward_weight": 0, "policy.guide.dynamics_weight": 0})
    assert run.score > max(unguided.score, logged(run)) + 2


def test_belief_starts_from_a_run_on_other_tasks():
    first = dingen.serial_pipeline(
        adapting_config("belief"), overrides={"env.train_tasks": [0, 3, 6, 9]}, train_iter=600
    )
    second = dingen.serial_pipeline(adapting_config("belief", init_from=str(first.run_dir)), train_iter=2)
    before, after = (dingen.load_policy(run.run_dir).task_model for run in (first, second))
    assert after.task_ids[: after.count].tolist() == [0, 1, 3, 4, 5, 6, 8, 9]
    nearest = (after.vectors[[0, 2, 5, 7], None] - before.vectors[:4]).norm(dim=2).argmin(1)
    assert nearest.tolist() == [0, 1, 2, 3]


def test_too_many_tasks_are_refused():
    with pytest.raises(dingen.UserError, match=r"has room for 3. Raise its max_tasks"):
        dingen.serial_pipeline(adapting_config("belief", task_model={"max_tasks": 3}))


ODD_LOGS = {
    "one task": lambda logs: [e for e in logs if e.task == 0],
    "tasks alike": lambda logs: [replace(e, task=task) for e in logs if e.task == 0 for task in range(10)],
    "one episode a task": lambda logs: logs[::20],
    "one step of a task": lambda logs: [
        dingen.Episode([[0.0, 0.0]], [[1.0]], [-1.0], 9, terminated=True),
        *(e for e in logs if e.task != 9),
    ],
    "a fragment as the prompt": lambda logs: [
        dingen.Episode([[0.0, 0.0]], [[1.0]], [0.0], 9, is_prompt=True),
        *logs,
    ],
    "one reward": lambda logs: [replace(e, rewards=np.eye(12)[3] * (n == 5)) for n, e in enumerate(logs)],
    "no reward": lambda logs: [replace(e, rewards=np.zeros(12)) for e in logs],
}


@pytest.mark.parametrize("kind", ODD_LOGS)
@pytest.mark.parametrize("name", SMALL)
def test_odd_logs_train(name, kind, tmp_path):
    dingen.save_dataset(
        dingen.EpisodeStore.from_episodes(ODD_LOGS[kind](list(toy_logs()))), tmp_path / "logs"
    )
    run = dingen.serial_pipeline(adapting_config(name) | {"dataset": {"path": tmp_path / "logs"}})
    assert run.status == "finished"
    assert np.isfinite(run.by_episode).all()


@pytest.mark.parametrize("name", SMALL)
def test_the_length_follows_the_data_and_is_stored(name, monkeypatch):
    module = dingen.POLICY_REGISTRY.module_of("focal" if name in ("csro", "unicorn") else name)
    monkeypatch.setattr(f"{module}._USUAL_LENGTH", 200)
    run = dingen.serial_pipeline(adapting_config(name), overrides={"pipeline.train_iter": None})
    assert run.train_iter == 100
    assert '"train_iter": 100,' in (run.run_dir / "config.json").read_text()
