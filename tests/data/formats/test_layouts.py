"""Each program's own layout, folders of files, and a plugin's format."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import dingen
from tests.support.logs import (
    as_dict,
    assert_holds,
    episodes,
    flat,
    macaw_rows,
    renamed,
    truncated,
    warns,
    without_finals,
    write,
)

KNOWN = episodes()


def test_d4rls_extras_are_left_alone():
    extras = {"infos/qpos": np.ones((18, 2)), "metadata/algorithm": "SAC", "metadata/policy/w": np.ones(7)}
    assert_holds(dingen.load_dataset(write("a.hdf5", flat(KNOWN) | extras, compression="gzip")), KNOWN)


def test_dict_observations_are_joined_by_sorted_key():
    arrays = flat(KNOWN)
    for key in ("observations", "next_observations"):
        seen = arrays.pop(key)
        arrays |= {f"{key}/speed": seen[:, 2], f"{key}/arm/joints": seen[:, :2]}
    assert_holds(store := dingen.load_dataset(write("a.hdf5", arrays)), KNOWN)
    assert store.provenance.observation_parts == (("arm/joints", (2,)), ("speed", ()))


def test_the_pickled_layouts():
    listed = [as_dict(episode) for episode in KNOWN]
    rows = flat(KNOWN)
    layouts = [
        listed,
        dict(enumerate(listed)),
        {key: [own[key] for own in listed] for key in rows},
        {key: values.tolist() for key, values in rows.items()},
        [{key: values[row] for key, values in rows.items()} for row in range(18)],
        [
            own | {"observations": [*e.observations, e.final_observation]}
            for own, e in zip(listed, KNOWN, strict=True)
        ],
        [own | {"terminals": own["terminals"].any(), "timeouts": own["timeouts"].any()} for own in listed],
    ]
    for layout in layouts:
        assert_holds(dingen.load_dataset(write("a.pkl", layout)), KNOWN)


def test_a_dict_observation_for_each_step_of_a_pickled_episode():
    listed = [as_dict(episode) for episode in KNOWN]
    for own in listed:
        for key in ("observations", "next_observations"):
            own[key] = [{"b": row[1:], "a": row[0]} for row in own[key]]
    assert_holds(dingen.load_dataset(write("a.pkl", listed)), KNOWN)


def test_d3rlpy_1_reads_terminals_on_the_last_row_only():
    arrays = flat(KNOWN, "next_observations")
    arrays["episode_terminals"] = (arrays["terminals"] | arrays.pop("timeouts")).astype(np.float32)
    arrays["terminals"] |= np.roll(arrays["terminals"], -1)
    arrays["discrete_action"] = False
    assert_holds(
        store := dingen.load_dataset(write("a.h5", arrays | {"version": "1.0"})), without_finals(KNOWN)
    )
    assert (store.provenance.format, store.provenance.warnings) == ("d3rlpy", ())
    assert warns(dingen.load_dataset(write("a.h5", arrays)), "no version")


@pytest.mark.parametrize("in_parts", [False, True])
def test_d3rlpy_2(in_parts):
    known = episodes([2] * 12, [True, False] * 6)
    arrays = {"version": "2.1", "num_episodes": 12, "columns": [b"observations", b"actions"]}
    for i, episode in enumerate(known):
        seen = episode.observations
        arrays |= {f"observations_{i}_0": seen[:, :1], f"observations_{i}_1": seen[:, 1:]} if in_parts else {}
        arrays |= {} if in_parts else {f"observations_{i}": seen}
        arrays |= {f"actions_{i}": episode.actions, f"rewards_{i}": episode.rewards[:, None]}
        arrays[f"terminated_{i}"] = episode.terminated
    assert_holds(dingen.load_dataset(write("a.h5", arrays)), without_finals(known))
    with pytest.raises(dingen.UserError, match="observations_12 is missing"):
        dingen.load_dataset(write("a.h5", arrays | {"num_episodes": 10**9}))


def load_macaw(rows):
    return dingen.load_dataset(write("a.hdf5", rows | {"discount_factor": 0.99}))


def test_macaws_episodes_are_turned_round():
    assert_holds(store := load_macaw(macaw_rows(KNOWN)), KNOWN)
    assert (store.provenance.format, store.provenance.warnings) == ("macaw", ())


def test_a_macaw_ring_that_wrapped():
    rows = macaw_rows(KNOWN)
    store = load_macaw({key: np.concatenate([values[16:], values[2:16]]) for key, values in rows.items()})
    first = KNOWN[0]
    remains = dingen.Episode(
        first.observations[:3], first.actions[:3], first.rewards[:3], 0, False, first.observations[3]
    )
    assert_holds(store, [remains, *KNOWN[1:]])
    assert warns(store, "1 episodes lost their end")


def test_meta_trajs_padding_is_dropped():
    listed = [as_dict(episode) | {"mask": np.ones(len(episode.rewards))} for episode in KNOWN]
    arrays = {
        key: np.stack([np.resize(own[key], (6, *own[key].shape[1:])) for own in listed])
        for key in ("observations", "actions", "rewards", "terminals")
    }
    arrays["mask"] = np.arange(6) < np.array([[5], [3], [6], [4]])
    arrays |= {"rewards": arrays["rewards"][..., None], "state_mean": np.ones(3), "state_std": np.ones(3)}
    store = dingen.load_dataset(write("a.hdf5", renamed(arrays, observations="obs")))
    assert_holds(store, without_finals(KNOWN))
    assert store.provenance.format == "meta_traj"


def test_stable_baselines_discrete_actions():
    arrays = {"obs": np.arange(6)[:, None], "actions": np.array([[0], [2], [1]] * 2), "rewards": np.ones(6)}
    store = dingen.load_dataset(write("a.npz", arrays | {"episode_starts": np.arange(6) % 3 == 0}))
    assert (store.provenance.discrete, store.actions[:3].tolist()) == (True, [[0], [2], [1]])
    with pytest.raises(dingen.UserError, match="obs is not an array of numbers, but of text"):
        dingen.load_dataset(write("a.npz", arrays | {"obs": np.array(["frame.png"] * 6)}))


@pytest.mark.parametrize(
    "name",
    [
        "dataset_task_{}.pkl",
        "buffers_walker2d_train_{}_sub_task_0.hdf5",
        "run3_goal{}_v2.npz",
        "{}.csv",
        "toy-{}-expert.parquet",
    ],
)
def test_a_folder_has_a_task_for_each_file(name):
    known = {task: episodes(seed=task, task=task) for task in (2, 10, 1)}
    for task, own in known.items():
        write(Path("data", name.format(task)), flat(own))
    for side in (
        "task_goals.pkl",
        "task_info_0.json",
        "env_walker2d_train_task1.pkl",
        "README.md",
        ".DS_Store",
    ):
        write(Path("data", side), [object()], "pkl")
    store = dingen.load_dataset("data")
    assert_holds(store, known[1] + known[2] + known[10])
    assert store.provenance.warnings == ()


def test_files_without_numbers_are_numbered_aloud_and_other_files_are_named():
    write("data/left.csv", flat(KNOWN))
    write("data/right.hdf5", flat(KNOWN))
    write("data/goals.pkl", {"goal": 3})
    Path("data/notes.txt").write_text("Collected on Monday.")
    store = dingen.load_dataset("data")
    assert (store.tasks, store.provenance.format) == ([0, 1], "csv, d4rl")
    assert warns(store, "left is 0, right is 1")
    assert warns(store, "hold no steps: goals.pkl, notes.txt")
    Path("data/up.csv").write_text("")
    with pytest.raises(dingen.UserError, match=r"up\.csv is empty"):
        dingen.load_dataset("data")


@pytest.mark.parametrize("suffix", ["csv", "tsv", "tab", "jsonl", "ndjson"])
def test_an_empty_table_of_any_suffix_is_not_passed_over_in_a_folder(suffix):
    write("data/left.csv", flat(KNOWN))
    Path(f"data/up.{suffix}").write_text("")
    with pytest.raises(dingen.UserError, match=f"up.{suffix} is empty"):
        dingen.load_dataset("data")


def test_shards_keep_the_tasks_that_they_name():
    for part, names in enumerate((["up", "down"], ["up", "left"])):
        write(f"data/part-{part}.csv", flat(KNOWN) | {"task": np.repeat(names, [8, 10])})
    store = dingen.load_dataset("data")
    assert [store.provenance.task_names[task] for task in store.task_ids[::2]] == ["up", "down", "up", "left"]


def test_a_time_limit_shows_across_files():
    known = [replace(episodes([4], [True], task)[0], task=task) for task in range(3)]
    for episode in known:
        write(f"data/{episode.task}.pkl", flat([episode], "timeouts"))
    assert_holds(dingen.load_dataset("data"), truncated(known))


def test_a_folder_of_folders_in_a_format():
    dingen.save_dataset(dingen.EpisodeStore.from_episodes(KNOWN), "data/task_3", "minari")
    shutil.copytree("data/task_3", "data/task_5")
    assert dingen.load_dataset("data").task_ids.tolist() == [3] * 4 + [5] * 4


def test_a_plugin_adds_a_format_and_a_broken_one_costs_a_warning(cli):
    @dingen.FORMAT_REGISTRY.register("steps_json")
    class StepsJson(dingen.Format):
        def recognises(self, path):
            return path.is_file() and path.read_bytes().startswith(b'{"paid"')

        def read(self, path, options):
            paid = json.loads(path.read_bytes())["paid"]
            return dingen.EpisodeStore.from_episodes([dingen.Episode(paid, paid, paid)])

        def write(self, store, path):
            path.write_text(json.dumps({"paid": store.rewards.tolist()}))

    @dingen.FORMAT_REGISTRY.register("broken")
    class Broken(dingen.Format):
        def recognises(self, path):
            raise KeyError(path)

    assert cli("data", "convert", write("a.npz", flat(KNOWN)), "b", "--to", "steps_json").exit_code == 0
    outcome = cli("data", "info", "b", "--json")
    assert [json.loads(outcome.stdout)[key] for key in ("format", "steps")] == ["steps_json", 18]
    assert "The format 'broken' failed" in outcome.stderr
