import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import dingen
from dingen.data.formats import native
from tests.support.toy import marked_episode, marked_store


def test_prompt_episodes_are_trained_on_only_where_a_task_has_no_others():
    both = [marked_episode(0, 0), marked_episode(0, 1, is_prompt=True)]
    store = dingen.EpisodeStore.from_episodes(
        [*both, marked_episode(1, 0, is_prompt=True), marked_episode(2, 0)]
    )
    assert [episode.observations[0, 0] for episode in store.training_episodes([0, 1, 2])] == [0, 150, 200]
    assert [episode.observations[0, 0] for episode in store.demonstrations(0, 1, 2)] == [51, 150, 200]
    assert store.demonstrations(1).tasks == [1]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"rewards": np.ones(11)}, "12 observations, 12 actions, 11 rewards"),
        ({"rewards": np.ones((12, 2))}, "one reward a step"),
        ({"actions": np.ones((12, 3))}, r"\(3,\), but earlier episodes have \(1,\)"),
        ({"actions": ["left"] * 12}, "not an array of numbers"),
        ({"rewards": np.r_[np.ones(11), 1e300]}, r"1e\+300, which is beyond float32.* in rewards"),
        ({"rewards": np.r_[np.ones(11), np.inf]}, "step 11 .*infinity in rewards"),
        ({"observations": np.full((12, 2), np.nan)}, "step 0 .*NaN in observations"),
    ],
)
def test_a_malformed_episode_is_named(change, words):
    episodes = [marked_episode(0, 0), marked_episode(3, 0), replace(marked_episode(3, 1), **change)]
    with pytest.raises(dingen.UserError, match=f"task 3, episode 1.*{words}"):
        dingen.EpisodeStore.from_episodes(episodes)


@pytest.fixture
def folder():
    native.write(marked_store(), Path("data"))
    return Path("data")


def test_the_native_format_is_mapped_and_never_changed(folder):
    store = dingen.load_dataset(folder)
    assert isinstance(store.observations.base, np.memmap)
    store.rewards[:] = 0
    assert dingen.load_dataset(folder).rewards[0] == 1


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: (folder / "actions.npy").unlink(), "actions.npy is missing"),
        (
            lambda folder: (folder / "rewards.npy").write_bytes((folder / "rewards.npy").read_bytes()[:-8]),
            "cut off",
        ),
        (lambda folder: np.save(folder / "rewards.npy", np.ones(3, np.float32)), "rewards.npy should be"),
        (lambda folder: np.save(folder / "rewards.npy", np.array([{}]), allow_pickle=True), "not an array"),
        (lambda folder: np.save(folder / "offsets.npy", np.zeros(41, np.int64)), "does not rise"),
        (lambda folder: np.save(folder / "offsets.npy", np.arange(41)), "offsets.npy implies 40"),
        (lambda folder: (folder / "dataset.json").write_text("{"), "not JSON"),
        (lambda folder: (folder / "dataset.json").write_text('{"format_version": 1}'), "incomplete"),
        (
            lambda folder: (folder / "dataset.json").write_text(json.dumps({"format_version": 3})),
            "Upgrade dingen",
        ),
    ],
)
def test_a_damaged_native_dataset_is_refused(folder, damage, words):
    damage(folder)
    with pytest.raises(dingen.UserError, match=words):
        dingen.load_dataset(folder)


def test_a_failed_write_leaves_nothing(monkeypatch, tmp_path):
    def full_disk(*_):
        raise OSError("no space")

    monkeypatch.setattr(np, "save", full_disk)
    with pytest.raises(OSError, match="no space"):
        native.write(marked_store(), Path("data"))
    assert list(tmp_path.iterdir()) == []
