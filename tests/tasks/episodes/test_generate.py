from pathlib import Path

import numpy as np
import pytest

import dingen
from dingen.tasks.episodes.generate import Order, behaviour_data
from tests.support.toy import toy_family

ORDER = Order(episodes=3, prompt_episodes=1, seed=0)


@pytest.fixture(autouse=True)
def own_cache(isolated, monkeypatch):
    monkeypatch.setenv("DINGEN_CACHE", "cache")


def test_data_is_made_once_with_a_progress_bar(capsys):
    first = behaviour_data(toy_family(), "expert", ORDER)
    assert "40/40" in capsys.readouterr().err
    again = behaviour_data(toy_family(test_tasks=[0]), "expert", ORDER)
    assert capsys.readouterr().err == ""
    np.testing.assert_array_equal(first.actions, again.actions)
    assert first.is_prompt.tolist() == [False, False, False, True] * 10
    assert len(np.unique(first.observations[first.offsets[:-1], 0])) == 40


def test_whatever_changes_the_data_misses_the_cache():
    retrained = toy_family()
    retrained.data_version = lambda quality: "new actor"
    for request in [
        (toy_family(), "expert", ORDER),
        (toy_family(), "medium", ORDER),
        (toy_family(), "expert", Order(3, 1, seed=1)),
        (toy_family(), "expert", Order(2, 1, seed=0)),
        (toy_family(wall=0.5), "expert", ORDER),
        (retrained, "expert", ORDER),
    ]:
        behaviour_data(*request)
    assert len(list(Path("cache").rglob("dataset.json"))) == 6


def test_a_damaged_cache_is_made_again(caplog):
    expected = behaviour_data(toy_family(), "expert", ORDER).rewards.copy()
    next(Path("cache").rglob("rewards.npy")).write_bytes(b"")
    np.testing.assert_array_equal(behaviour_data(toy_family(), "expert", ORDER).rewards, expected)
    assert "damaged" in caplog.text


def test_an_unusable_cache_names_the_setting():
    Path("cache").write_text("a file")
    with pytest.raises(dingen.UserError, match="DINGEN_CACHE"):
        behaviour_data(toy_family(), "expert", ORDER)
