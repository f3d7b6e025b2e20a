import collections
import datetime
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import dingen
from dingen.data.formats.safe_pickle import load_data_pickle
from tests.support.files import pickled_episode, write_pickle, write_prompt_files
from tests.support.logs import as_dict, assert_holds, episodes


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_plain_data_reads_as_pickle_would_read_it(protocol):
    grid = np.arange(24).reshape(2, 3, 4)
    content = collections.OrderedDict(
        arrays=[
            grid,
            np.asfortranarray(grid),
            grid[:, ::2],
            grid.transpose(1, 0, 2),
            grid.astype(">f4"),
            grid > 3,
        ],
        odd=[np.zeros((0, 2)), np.array(["a", "bc"]), np.array(1.5)],
        scalars=[np.float32(0.5), np.bool_(True), 1, "x", None, b"\xff"],
    )
    np.testing.assert_equal(load_data_pickle(write_pickle(Path("a.pkl"), content, protocol)), dict(content))


def test_arrays_of_objects_are_read_as_lists():
    assert load_data_pickle(write_pickle(Path("a.pkl"), np.array([{"a": 1}, {}]))) == [{"a": 1}, {}]


def test_numpy_1_names_are_admitted():
    Path("a.pkl").write_bytes(pickle.dumps(np.arange(3), 2).replace(b"numpy._core", b"numpy.core"))
    assert load_data_pickle(Path("a.pkl")).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "content",
    [
        datetime.date(2020, 1, 1),
        torch.ones(2),
        print,
        np.array([Path("a")]),
        np.zeros(1, [("a", "O")]),
        np.ndarray,
        list,
    ],
)
def test_anything_else_is_refused(content):
    with pytest.raises(dingen.UserError, match=r"a\.pkl holds .* not plain data"):
        load_data_pickle(write_pickle(Path("a.pkl"), [content]))


def test_a_pickle_cannot_alter_the_reader():
    sets_an_attribute = b"cnumpy\nndarray\n(N}Vcontent\nI1\nstb."
    Path("a.pkl").write_bytes(sets_an_attribute)
    with pytest.raises(dingen.UserError, match="not plain data"):
        load_data_pickle(Path("a.pkl"))


def test_di_engines_tensors_are_refused_with_a_way_out():
    with pytest.raises(dingen.UserError, match=r"torch.*data_type='hdf5'"):
        dingen.load_dataset(write_pickle(Path("a.pkl"), [{"obs": torch.ones(2)}]))


@given(st.floats(0, 0.999))
def test_a_cut_off_file_is_refused(share):
    whole = pickle.dumps([pickled_episode()])
    Path("a.pkl").write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(dingen.UserError, match=r"a\.pkl is (empty|cut off)"):
        dingen.load_dataset("a.pkl")


def test_tasks_come_from_the_names_and_two_files_are_one_task():
    folder = write_prompt_files(Path("data"), tasks=[2, 10])
    episode = pickled_episode(seed=7)
    write_pickle(folder / "toy-10-expert.pkl", [episode])
    (folder / "._toy-2-prompt-expert.pkl").write_bytes(b"left by macOS")
    store = dingen.load_dataset(folder)
    assert store.task_ids.tolist() == [2, 2, 2, 10, 10, 10, 10]
    (read,) = store.training_episodes([10])
    np.testing.assert_array_equal(read.rewards, episode["rewards"][:, 0])
    np.testing.assert_array_equal(read.final_observation, episode["next_observations"][-1])
    assert len(store.training_episodes([2])) == len(store.demonstrations(10)) == 3


def test_a_flag_at_one_fixed_length_is_a_time_limit_and_others_are_terminals():
    fixed = dingen.load_dataset(write_pickle(Path("a.pkl"), [pickled_episode(12), pickled_episode(12)]))
    assert fixed.terminated.tolist() == [False, False]
    assert "time limit" in fixed.provenance.warnings[0]
    unflagged = pickled_episode(12) | {"terminals": np.zeros(12)}
    varied = dingen.load_dataset(write_pickle(Path("b.pkl"), [pickled_episode(5), unflagged]))
    assert varied.terminated.tolist() == [True, False]
    assert varied.provenance.warnings == ()


def test_qualities_are_never_mixed():
    folder = write_prompt_files(Path("data"), tasks=[0])
    write_pickle(folder / "toy-0-medium.pkl", [pickled_episode()])
    assert len(dingen.load_dataset(folder, quality="medium")) == 1
    assert len(dingen.load_dataset(folder)) == 3
    assert "The expert ones were read" in dingen.load_dataset(folder).provenance.warnings[0]
    with pytest.raises(dingen.UserError, match="no random files"):
        dingen.load_dataset(folder, quality="random")


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"a.pkl": [1, 2]}, "not a list of episodes"),
        ({"a.pkl": [{"observations": [1.0], "rewards": [1.0]}]}, "episode 0 has no 'actions'"),
        ({"a.pkl": [], "b.pkl": []}, "a.pkl holds no episodes"),
        ({"a-0-expert.pkl": [], "b-0-expert.pkl": []}, "mixes the families a, b"),
        ({"inner/a-0-expert.pkl": []}, "such as data.inner"),
    ],
)
def test_a_folder_that_makes_no_sense_is_explained(files, words):
    for name, content in files.items():
        write_pickle(Path("data", name), content)
    with pytest.raises(dingen.UserError, match=words):
        dingen.load_dataset("data")


def test_short_episodes_that_are_read_together_stay_apart_and_a_fault_names_its_own():
    known = episodes([3, 1, 2] * 200, [True, False, False] * 200)
    entries = [as_dict(episode) for episode in known]
    assert_holds(store := dingen.load_dataset(write_pickle(Path("many.pkl"), entries)), known)
    assert store.provenance.warnings == ()
    entries[555]["rewards"] = np.full(3, np.nan, dtype=np.float32)
    with pytest.raises(dingen.UserError, match=r"episode 555, row 0 .*NaN in rewards"):
        dingen.load_dataset(write_pickle(Path("many.pkl"), entries))
