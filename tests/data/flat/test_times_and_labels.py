"""Logs that are in order stay so, and labels and files that differ stay apart."""

import numpy as np
import pytest

import dingen
from tests.support.logs import warns, write

STEP, EPISODE = np.tile(np.arange(6), 3), np.repeat(np.arange(3), 6)
ROW = np.arange(18)
DONE = {"done": STEP == 5}
JITTERED = 0.02 * STEP + np.random.default_rng(0).uniform(0, 0.002, 18)


def log(name="log.csv", rows=slice(None), **labels):
    steps = {"observations": ROW[:, None] + 0.5, "actions": np.full((18, 1), 0.5), "rewards": ROW + 0.5}
    return write(name, {key: np.asarray(values)[rows] for key, values in (steps | labels).items()})


def assert_in_order(store, lengths=(6, 6, 6)):
    assert (store.lengths.tolist(), store.rewards.tolist()) == (list(lengths), (ROW + 0.5).tolist())


@pytest.mark.parametrize("name", ["time", "timestamp", "t", "step"])
@pytest.mark.parametrize("rows", [slice(None), slice(None, None, -1)])
@pytest.mark.parametrize("flags", [DONE, {"done": np.isin(ROW, (5, 17))}])
def test_a_clock_that_restarts_is_not_sorted(name, rows, flags):
    assert_in_order(dingen.load_dataset(log(rows=rows, **flags, **{name: JITTERED})))


@pytest.mark.parametrize("marks", [DONE, {"episode": EPISODE}, DONE | {"episode": EPISODE}])
@pytest.mark.parametrize("name", ["time", "timestamp"])
@pytest.mark.parametrize(
    "times",
    [
        (65532 + ROW) % 65536,
        (20 + ROW) % 24,
        10 - STEP,
        100 - ROW,
        [f"2024-10-27T02:{(30 + 10 * row + (row > 2)) % 60:02}:00" for row in ROW],
        ["" if row == 2 else str(row) for row in ROW],
        np.where(ROW == 2, np.nan, ROW),
        [f"0{1 + row % 3}/0{1 + row // 3}/2024" for row in ROW],
    ],
)
def test_a_time_that_wraps_counts_down_or_cannot_be_read_changes_nothing(times, name, marks):
    assert_in_order(dingen.load_dataset(log(**marks, **{name: times})))


def test_times_that_are_pickled_objects_are_passed_over():
    assert_in_order(dingen.load_dataset(log("log.npz", **DONE, timestamps=ROW.astype(object))))


@pytest.mark.parametrize("name", ["timestamp", "t"])
def test_idle_steps_under_a_coarse_clock_are_kept(name):
    idle = {"observations": EPISODE[:, None] + 0.5, "rewards": np.ones(18), name: ROW // 3}
    assert dingen.load_dataset(log(episode=EPISODE, **idle)).lengths.tolist() == [6, 6, 6]


@pytest.mark.parametrize("name", ["time", "timestamp"])
@pytest.mark.parametrize(
    "rows",
    [np.random.default_rng(0).permutation(18), [1, 0, *ROW[2:]], [0, 2, 1, *ROW[3:]], [0, 1, *ROW[1:]]],
)
def test_a_time_that_ticks_evenly_once_sorted_orders_the_rows(rows, name):
    assert_in_order(dingen.load_dataset(log(rows=rows, **DONE, **{name: 0.5 * ROW})))


def test_a_full_turn_of_a_counter_is_kept_but_dates_put_a_ring_buffer_in_order():
    assert_in_order(dingen.load_dataset(log(episode=0 * ROW, time=(14 + ROW) % 18)), [18])
    days = [f"2024-05-{1 + row:02}" for row in ROW]
    assert_in_order(dingen.load_dataset(log(rows=np.roll(ROW, 4), episode=0 * ROW, time=days)), [18])


def test_a_time_that_is_named_as_the_step_overrules_the_file():
    store = dingen.load_dataset(log(episode=EPISODE, time=10 - STEP), columns={"step": "time"})
    assert store[0].rewards.tolist() == [5.5, 4.5, 3.5, 2.5, 1.5, 0.5]


@pytest.mark.parametrize("labels", [("1.1", "1.10", "1.2"), ("100", "1e2", "7")])
def test_labels_that_are_equal_only_as_numbers_stay_apart(labels):
    store = dingen.load_dataset(log(episode=np.repeat(labels, 6)))
    assert_in_order(store)
    assert warns(store, "which count as two labels")
    store = dingen.load_dataset(log(episode=EPISODE, task=np.repeat(labels, 6)))
    assert tuple(map(store.name_of, store.task_ids)) == labels


def test_spellings_of_a_whole_number_are_one_label():
    store = dingen.load_dataset(log(episode=np.repeat(["1", "1.0", "02", "2", "3", "3"], 3)))
    assert_in_order(store)
    assert warns(store, "which count as one label")


@pytest.mark.parametrize("suffix", ["csv", "npz"])
@pytest.mark.parametrize("clock", [{}, {"t": JITTERED}, {"step": STEP}, {"step": ROW}])
def test_parts_that_each_number_their_episodes_from_0(clock, suffix):
    for part, rows in enumerate((slice(12), slice(12, 15), slice(15, None))):
        log(f"logs/part_{part}.{suffix}", rows, episode=EPISODE % 2, **clock)
    assert_in_order(dingen.load_dataset("logs"))


def test_rows_that_are_dealt_out_among_parts_come_together():
    for part in range(3):
        log(f"logs/part_{part}.csv", slice(part, None, 3), episode=EPISODE, step=STEP)
    assert_in_order(dingen.load_dataset("logs"))


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (("task_0", "task_1"), {"episode": np.minimum(EPISODE, 1)}),
        (("task_0", "task_1"), {"episode": np.minimum(EPISODE, 1), "step": ROW}),
        (("left", "right"), {"episode": np.minimum(EPISODE, 1)}),
        (("log0", "log1"), {"episode": np.repeat([0, 1, 1, 0], [6, 6, 3, 3])}),
        (("log0", "log1"), {"episode": 0 * ROW, "step": ROW}),
    ],
)
def test_files_that_only_share_an_episodes_number_are_tasks_of_their_own(names, labels):
    for name, rows in zip(names, (slice(12), slice(12, None)), strict=True):
        log(f"logs/{name}.csv", rows, **labels)
    store = dingen.load_dataset("logs")
    assert np.repeat(store.task_ids, store.lengths).tolist() == [0] * 12 + [1] * 6
