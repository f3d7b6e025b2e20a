"""Rows in their true order and episodes, however a log lists them."""

import gzip
import json
import lzma
import pickle
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st

import dingen
from tests.support.logs import (
    as_dict,
    assert_holds,
    columns,
    csv_text,
    episodes,
    flat,
    truncated,
    warns,
    without_finals,
    write,
)

KNOWN = without_finals(episodes())
STEPS = np.concatenate([range(len(episode.rewards)) for episode in KNOWN])
EPISODE = np.repeat(range(4), [5, 3, 6, 4])
BARE = flat(episodes(), "next_observations")
START = datetime(2024, 5, 31, 23, 59, 52)


def load(arrays, rows=slice(None), name="log.csv"):
    return dingen.load_dataset(write(name, {key: np.asarray(own)[rows] for key, own in arrays.items()}))


def in_known_order(store):
    firsts = [episode.rewards[0] for episode in KNOWN]
    return dingen.EpisodeStore.from_episodes(sorted(store, key=lambda e: firsts.index(e.rewards[0])))


def times(layout):
    return [(START + timedelta(seconds=row)).strftime(layout) for row in range(18)]


@pytest.mark.parametrize("labels", [{}, {"episode": EPISODE}])
@pytest.mark.parametrize(
    "clock",
    [
        {"t": times("%Y-%m-%dT%H:%M:%S")},
        {"t": times("%Y-%m-%d %H:%M:%S.%f+02:00")},
        {"timestamp": times("%d.%m.%Y %H:%M:%S")},
        {"t": times("%d %b %Y %H:%M:%S")},
        {"t": [f'"{time}"' for time in times("%A, %B %d, %Y %H:%M:%S")]},
        {"time": times("%m/%d/%Y %I:%M:%S %p")},
        {"t": [f"2024-05-31T10:00:00.{row:09}Z" for row in range(18)]},
        {"t": [f"0:{55 + row // 4}:{15 * (row % 4):02}" for row in range(18)]},
        {"t": 1714521600000000000 + np.arange(18)},
        {"step": [f"step_{row}" for row in range(18)]},
        {"step": STEPS},
    ],
)
def test_a_log_with_its_newest_row_first_is_turned_round(clock, labels):
    assert load(BARE | labels | clock).provenance.warnings == ()
    store = load(BARE | labels | clock, slice(None, None, -1))
    assert_holds(in_known_order(store), KNOWN)
    assert warns(store, "newest first")


def test_times_of_parquet_and_times_that_are_shared():
    seconds = np.datetime64("2024-05-31T10:00:00", "ms") + np.arange(18) // 2 * np.timedelta64(1, "s")
    store = load(BARE | {"episode": EPISODE, "t": seconds}, slice(None, None, -1), "log.parquet")
    assert_holds(in_known_order(store), KNOWN)


@pytest.mark.parametrize(
    ("clock", "words"),
    [
        ({"t": STEPS.max() - STEPS}, "counts down"),
        ({"time": np.tile([0.02, 0.01, 0.03, 0.015], 5)[:18]}, "as a duration"),
        ({"t": ["late", "early"] * 9}, "order of values such as 'late' in t is not known"),
    ],
)
def test_a_column_that_is_no_clock_orders_nothing(clock, words):
    assert_holds(store := load(BARE | {"episode": EPISODE} | clock), KNOWN)
    assert warns(store, words)


def test_dates_that_can_be_read_in_two_orders_are_refused():
    with pytest.raises(dingen.UserError, match="whether the day or the month comes first"):
        load(BARE | {"t": [f"0{1 + row % 3}/0{1 + row // 3}/2024" for row in range(18)]})


@given(st.integers(0, 999), st.lists(st.integers(0, 17), min_size=1, max_size=3))
def test_shuffled_rows_with_duplicates_are_put_back(seed, twice):
    rows = np.random.default_rng(seed).permutation([*range(18), *twice])
    store = load(BARE | {"episode": EPISODE, "step": STEPS}, rows)
    assert_holds(in_known_order(store), KNOWN)
    assert warns(store, f"{len(twice)} rows are duplicates")


def test_shuffled_rows_whose_order_cannot_be_told_are_refused():
    rows = np.random.default_rng(0).permutation(18)
    with pytest.raises(dingen.UserError, match="share step 1 of episode 2, so their order cannot be told"):
        load(BARE | {"episode": EPISODE, "step": np.where(np.arange(18) == 10, 1, STEPS)}, rows)
    with pytest.raises(dingen.UserError, match="Name the column of episodes"):
        load(BARE | {"step": STEPS}, rows)
    assert warns(load(BARE | {"episode": EPISODE}, rows), "the file's order is kept")


def test_shuffled_rows_of_labelled_episodes_follow_their_next_observations():
    store = load(flat(episodes()) | {"episode": EPISODE}, np.random.default_rng(0).permutation(18))
    assert_holds(in_known_order(store), episodes())


@pytest.mark.parametrize("labels", [{}, {"episode": EPISODE}])
def test_gaps_and_repeats_are_named(labels):
    arrays = BARE | labels | {"step": STEPS}
    assert warns(load(arrays, np.delete(range(18), 10)), "step has a gap in 1 places, first from 1 to 3")
    assert_holds(store := load(arrays, [*range(11), *range(10, 18)]), KNOWN)
    assert warns(store, "1 rows are duplicates of others, the first at step 2")
    store = load(arrays | {"step": np.where(np.arange(18) == 10, 1, STEPS)})
    assert_holds(store, KNOWN)
    assert warns(store, "step repeats or goes back in 1 places, first from 1 to 1")


@pytest.mark.parametrize("labels", [{}, {"episode": EPISODE // 4}])
def test_a_counter_that_restarts_ends_an_episode_that_no_flag_ends(labels):
    assert_holds(load(flat(episodes(), "next_observations", "timeouts") | labels | {"step": STEPS}), KNOWN)


@pytest.mark.parametrize("first", [1714521600000000000, 2**70])
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "pkl"])
def test_long_labels_stay_apart(first, suffix):
    table = columns(flat(episodes(), "next_observations", "terminals", "timeouts"))
    table = {key: own.tolist() for key, own in table.items()}
    labels = {"episode": [first + int(e) for e in EPISODE], "task": [first + int(e) // 2 for e in EPISODE]}
    if suffix == "pkl":
        content = pickle.dumps(flat(episodes(), "next_observations", "terminals", "timeouts") | labels)
    else:
        content = (csv_text if suffix == "csv" else json_lines)(table | labels).encode()
    Path(f"log.{suffix}").write_bytes(content)
    store = dingen.load_dataset(f"log.{suffix}")
    assert (store.lengths.tolist(), store.task_ids.tolist()) == ([5, 3, 6, 4], [0, 0, 1, 1])
    assert store.provenance.task_names == (str(first), str(first + 1))


def json_lines(table):
    rows = zip(*(np.asarray(own, dtype=object).tolist() for own in table.values()), strict=True)
    return "".join(json.dumps(dict(zip(table, row, strict=True))) + "\n" for row in rows)


@pytest.mark.parametrize(
    "names",
    [
        ("part-00000.csv", "part-00001.csv"),
        ("train-00000-of-00002.parquet", "train-00001-of-00002.parquet"),
        ("shard_9.npz", "shard_10.npz"),
        ("chunk0.hdf5", "chunk1.hdf5"),
        ("part_1.pkl", "part_2.pkl"),
        ("2024-05-01.csv", "2024-05-02.csv"),
        ("log1.csv", "log2.csv"),
    ],
)
def test_the_pieces_of_a_log_are_one_task_and_an_episode_may_span_them(names):
    arrays = BARE | {"episode": EPISODE, "step": STEPS}
    for name, rows in zip(names, (slice(10), slice(10, None)), strict=True):
        write(f"logs/{name}", {key: own[rows] for key, own in arrays.items()})
    assert_holds(dingen.load_dataset("logs"), KNOWN)


def test_each_task_may_have_its_pieces_and_a_fault_names_its_own_file():
    for task in (3, 7):
        for part, rows in enumerate((slice(10), slice(10, None))):
            write(f"logs/task_{task}_part_{part}.csv", {key: own[rows] for key, own in BARE.items()})
    assert_holds(dingen.load_dataset("logs"), [replace(e, task=task) for task in (3, 7) for e in KNOWN])
    write(
        "logs/task_7_part_1.csv",
        {key: own[10:] for key, own in BARE.items()} | {"rewards": [1e40] * np.ones(8)},
    )
    with pytest.raises(
        dingen.UserError, match=r"task_7_part_1.csv, line 2: reward is 1e\+40, which is beyond"
    ):
        dingen.load_dataset("logs")


@pytest.mark.parametrize("count", [1, 3, 30])
@pytest.mark.parametrize("time_first", [True, False])
def test_arrays_of_time_by_environment_with_episode_starts(count, time_first):
    lengths = [np.roll([5, 3, 6, 4], env) for env in range(count)]
    streams = [episodes(own, [False] * 4, seed) for seed, own in enumerate(lengths)]
    logs = [flat(own, "next_observations", "terminals") for own in streams]
    for task, log in enumerate(logs):
        log |= {"episode_starts": np.roll(log.pop("timeouts"), 1), "task": np.full(18, task)}
    arrays = {key: np.stack([log[key] for log in logs], int(time_first)) for key in logs[0]}
    known = [replace(episode, task=task) for task, own in enumerate(streams) for episode in own]
    assert_holds(dingen.load_dataset(write("log.npz", arrays)), truncated(without_finals(known)))


@pytest.mark.parametrize("left_out", [(), ("next_observations",)])
@pytest.mark.parametrize("shift", [0, -1])
def test_every_flagged_step_near_a_goal_stays_a_terminal(left_out, shift):
    arrays = flat(episodes([10] * 3, [False] * 3), *left_out)
    arrays["terminals"] = np.tile(np.arange(10) >= 6, 3)
    arrays["rewards"] = arrays["terminals"] + np.float32(shift)
    store = dingen.load_dataset(write("log.hdf5", arrays))
    assert store.lengths.tolist() == [7, 1, 1, 1] * 3
    assert store.terminated.all()
    assert (store.returns - shift * store.lengths).tolist() == [1] * 12


def test_breaks_show_in_observations_of_any_unit():
    for scale, offset in ((1e-7, 0), (1, 1e6)):
        arrays = flat(episodes(), "terminals", "timeouts")
        arrays |= {key: arrays[key] * scale + offset for key in ("observations", "next_observations")}
        assert load(arrays, name="log.npz").lengths.tolist() == [5, 3, 6, 4]


def test_detail_that_float32_loses_is_named():
    seen = BARE["observations"].astype(np.float64)
    seen[:, 1] += 1e9
    for name in ("log.csv", "log.npz"):
        assert warns(load(BARE | {"observations": seen}, name=name), "Column 1 of observations varies by")


@pytest.mark.parametrize("content", [flat(episodes()), [flat(episodes())], list(map(as_dict, episodes()))])
def test_what_numpy_save_has_pickled_is_read(content):
    np.save("log.npy", content)
    assert_holds(dingen.load_dataset("log.npy"), episodes())


def test_numpy_save_runs_no_code():
    np.save("log.npy", {"observations": Path("log")})
    with pytest.raises(dingen.UserError, match="not plain data"):
        dingen.load_dataset("log.npy")


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress), (".xz", lzma.compress)])
@pytest.mark.parametrize("layout", ["csv", "steps", "columns", "episodes"])
def test_json_lines_and_compressed_tables(layout, suffix, pack):
    arrays = flat(episodes())
    text = {
        "csv": csv_text(columns(arrays)),
        "steps": json_lines(arrays),
        "columns": json_lines(columns(arrays)),
        "episodes": json_lines({key: [as_dict(e)[key].tolist() for e in episodes()] for key in arrays}),
    }[layout]
    path = Path(("log.csv" if layout == "csv" else "log.jsonl") + suffix)
    path.write_bytes(pack(text.encode()))
    assert_holds(dingen.load_dataset(path), episodes())


def test_faults_in_json_lines_and_archives_are_named(monkeypatch):
    lines = json_lines(BARE).splitlines()
    for line, words in (
        ("{", "line 3 is not JSON"),
        (lines[2].replace("rewards", "x"), "line 3: rewards is empty"),
    ):
        Path("log.jsonl").write_text("\n".join([*lines[:2], line, *lines[3:]]))
        with pytest.raises(dingen.UserError, match=words):
            dingen.load_dataset("log.jsonl")
    Path("log.csv.gz").write_bytes(packed := gzip.compress(csv_text(columns(BARE)).encode() * 1000))
    monkeypatch.setenv("DINGEN_MEMORY_LIMIT", "1MB")
    with pytest.raises(dingen.UserError, match="unpacked, would take"):
        dingen.load_dataset("log.csv.gz")
    Path("log.csv.gz").write_bytes(packed[:200])
    with pytest.raises(dingen.UserError, match="cut off or damaged"):
        dingen.load_dataset("log.csv.gz")


@pytest.mark.parametrize("name", ["minari", "dingen"])
def test_one_episode_without_its_final_observation_costs_the_others_nothing(name):
    known = [*episodes()[:1], *KNOWN[1:2], *episodes()[2:]]
    dingen.save_dataset(dingen.EpisodeStore.from_episodes(known), "saved", name)
    assert_holds(store := dingen.load_dataset("saved"), known)
    drawn = dingen.Transitions(store, "cpu")(2000)
    assert len(drawn["rewards"].unique()) == 17
    assert drawn["next_observations"][drawn["truncated"]].unique(dim=0).tolist() == [
        known[3].final_observation.tolist()
    ]
