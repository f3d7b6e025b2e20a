"""Mixed logs, best episodes, transitions by task, and the columns that mark a task."""

import logging

import numpy as np
import pytest
import torch

import dingen
from dingen.data.selection import good_episodes, task_marks
from tests.support.adapting import adapting_config
from tests.support.toy import marked_episode
from tests.tasks.control.test_adaptation import toy_logs


def store_of(*returns_by_task):
    return dingen.EpisodeStore.from_episodes(
        dingen.Episode([0.0], [0.0], [value], task)
        for task, own in enumerate(returns_by_task)
        for value in own
    )


def test_mixed_logs_rise_from_random_to_expert_and_have_no_prompt_set():
    logs = toy_logs()
    by_episode = logs.returns.reshape(10, 20).mean(0)
    assert (np.diff(by_episode.reshape(4, 5).mean(1)) > 0).all()
    assert by_episode[0] < -6 < -1 < by_episode[-1]
    assert not logs.is_prompt.any()


@pytest.mark.parametrize(("amount", "kept"), [(1, [5, 9]), (2, [5, 4, 9]), (0.5, [5, 4, 9]), (0.01, [5, 9])])
def test_best_episodes_by_count_or_share(amount, kept):
    assert store_of([1, 5, 2, 4], [9]).best(amount).returns.tolist() == kept


def test_the_run_says_that_best_episodes_are_the_demonstrations(caplog):
    caplog.set_level(logging.INFO, "dingen")
    config = adapting_config("prompt_dt") | {"evaluator": {}}
    run, logs = dingen.serial_pipeline(config, overrides={"dataset.best_episodes": 3}), toy_logs()
    assert (
        "10 of 10 tasks have no prompt set, so their demonstrations are their best 3 episodes" in caplog.text
    )
    returns = np.sort(logs.returns[logs.task_ids == 2])
    assert (run.table[0]["demonstrations"], run.table[0]["logs"]) == pytest.approx(
        (returns[-3:].mean(), returns.mean())
    )


@pytest.mark.parametrize("amount", [0, -1, 1.5])
def test_a_senseless_amount_is_refused(amount):
    with pytest.raises(dingen.UserError, match=r"dataset.best_episodes: is .* Give a count"):
        dingen.serial_pipeline(adapting_config("belief"), overrides={"dataset.best_episodes": amount})


def test_good_episodes_lie_within_the_margin_of_their_own_tasks_best():
    store = store_of([0, 0, 0, 9, 10], [-10, -9, 0, 0, 0])
    # The rewards' standard deviation is 6.02, so the margins are 0.6 and 1.2.
    assert good_episodes(store, 0.1).tolist() == [0, 0, 0, 0, 1, 0, 0, 1, 1, 1]
    assert good_episodes(store, 0.2).tolist() == [0, 0, 0, 1, 1, 0, 0, 1, 1, 1]
    assert good_episodes(store, None).all()


@pytest.mark.parametrize(("shows_goal", "marks"), [(False, [1]), (True, [])])
def test_a_resting_column_is_a_mark_unless_it_tells_what_to_do(shows_goal, marks):
    rng, episodes = np.random.default_rng(0), []
    for task, (goal, idle) in enumerate(rng.normal(size=(100, 2))):
        places = rng.normal(size=30)
        seen = np.stack([places, np.full(30, goal if shows_goal else idle), np.zeros(30)], axis=1)
        episodes.append(dingen.Episode(seen, goal - places, np.zeros(30), task))
    assert task_marks(dingen.EpisodeStore.from_episodes(episodes)) == marks


def test_windows_of_transitions_span_a_tasks_episodes_with_their_end_flags():
    def episode(task, number, length, terminated):
        own = marked_episode(task, number, length)
        return dingen.Episode(
            own.observations, own.actions, own.rewards, task, terminated, np.array([-1.0, number])
        )

    episodes = [episode(1, 0, 2, True), episode(4, 0, 1, False), episode(1, 1, 2, False)]
    transitions = dingen.Transitions(dingen.EpisodeStore.from_episodes(episodes), torch.device("cpu"))
    batch = transitions.draw(torch.tensor([1, 4]), length=4)
    assert batch["observations"][0].tolist() == [[100, 0], [100, 1], [101, 0], [101, 1]]
    assert batch["next_observations"][0].tolist() == [[100, 1], [-1, 0], [101, 1], [-1, 1]]
    assert batch["terminated"][0].tolist() == [False, True, False, False]
    assert batch["truncated"][0].tolist() == [False, False, False, True]
    assert batch["mask"].tolist() == [[True] * 4, [True, False, False, False]]
    tasks = transitions.even_tasks(200)
    steps = transitions.draw(tasks)["observations"]
    assert torch.equal(steps[:, 0].long() // 100, tasks)
    assert len(steps.unique(dim=0)) == 5


def test_a_fragment_does_not_beat_whole_episodes_by_having_fewer_costs():
    whole, fragment, ended = (
        dingen.Episode(np.zeros(length), np.zeros(length), np.full(length, cost), terminated=terminated)
        for length, cost, terminated in ((10, -0.5, False), (2, -1.0, False), (4, -1.0, True))
    )
    assert dingen.EpisodeStore.from_episodes([whole, fragment]).best(1).lengths.tolist() == [10]
    assert dingen.EpisodeStore.from_episodes([whole, fragment, ended]).best(1).lengths.tolist() == [4]
