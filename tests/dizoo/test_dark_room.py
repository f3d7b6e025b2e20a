import numpy as np
import pytest

import dingen
from dingen.tasks.episodes.generate import Order, behaviour_data, behaviour_rollouts
from tests.dizoo.zoo import family


def test_walls_stop_the_agent_and_only_the_goal_pays():
    env = family("dark_room").make_env((8, 3))
    assert env.reset()[0].tolist() == [4, 4]
    steps = [env.step(action) for action in (1, 1, 1, 1, 1, 4, 0, 2)]
    assert [step[0].tolist() for step in steps[3:]] == [[8, 4], [8, 4], [8, 3], [8, 3], [7, 3]]
    assert [step[1] for step in steps] == [0, 0, 0, 0, 0, 1, 1, 0]
    assert [env.step(0)[3] for _ in range(12)] == [False] * 11 + [True]


def test_every_cell_but_the_start_is_a_goal_and_a_fifth_are_held_out():
    tasks = family("dark_room")
    assert len(set(tasks.tasks)) == 80
    assert (4, 4) not in tasks.tasks
    assert len(tasks.split("test").evaluation) == 16


def test_the_expert_earns_the_best_return():
    tasks = family("dark_room")
    returns = [played.episode.rewards.sum() for played in behaviour_rollouts(tasks, "expert", range(80), 1)]
    assert returns == [tasks.best_return(task) for task in range(80)]
    assert tasks.best_return(tasks.tasks.index((0, 8))) == 13


def test_mixed_logs_rise_from_chance_to_the_best():
    tasks = family("dark_room")
    means = behaviour_data(tasks, "mixed", Order(3, 0, 0)).returns.reshape(80, 3).mean(0)
    assert means[0] < 1 < 5 < means[1] < 12
    assert np.isclose(means[2], 16.5)


def test_the_picture_shows_the_goal_at_the_top_right():
    env = family("dark_room").make_env((8, 8))
    env.reset()
    picture = env.render()
    assert picture.shape == (144, 144, 3)
    assert [picture[8, -8].argmax(), picture[72, 72].argmax(), picture[-8, 8].argmax()] == [1, 0, 2]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["belief", "ad"])
def test_it_finds_held_out_goals_and_goes_back_to_them(name):
    run = dingen.serial_pipeline(f"dark_room_{name}")
    assert len(run.by_episode) == 20
    assert run.by_episode[0] < 4 < 9 < run.score


def test_belief_refuses_to_search_around_discrete_actions():
    with pytest.raises(dingen.UserError, match="search_spread is set, but the env's actions are discrete"):
        dingen.serial_pipeline("dark_room_belief", overrides={"policy.search_spread": 0.5})
