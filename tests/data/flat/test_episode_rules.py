"""Finding episodes in flat logs."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, strategies as st

import dingen
from tests.support.logs import assert_holds, episodes, flat, renamed, truncated, warns, without_finals, write

KNOWN = episodes()
NO_FLAGS = "terminals", "timeouts"


def load(arrays, **options):
    return dingen.load_dataset(write("log.npz", arrays), **options)


@pytest.mark.parametrize("container", ["hdf5", "npz", "pkl", "csv", "parquet"])
def test_every_container_is_known_by_its_content(container):
    store = dingen.load_dataset(write("log.bin", flat(KNOWN), container))
    assert_holds(store, KNOWN)
    assert store.provenance.warnings == ()
    assert store.provenance.format == {"hdf5": "d4rl", "pkl": "pickle"}.get(container, container)


@pytest.mark.parametrize(
    "names",
    [
        dict(
            observations="observation",
            actions="action",
            rewards="reward",
            terminals="terminal",
            timeouts="timeout",
        ),
        dict(
            observations="states",
            next_observations="next_states",
            terminals="terminations",
            timeouts="truncations",
        ),
        dict(
            observations="Obs",
            next_observations="Next Obs",
            terminals="Terminated",
            timeouts="TimeLimit.truncated",
        ),
    ],
)
def test_other_names_and_flags_as_columns_of_floats(names):
    arrays = flat(KNOWN)
    arrays |= {key: arrays[key].astype(float)[:, None] for key in ("rewards", *NO_FLAGS)}
    assert_holds(load(renamed(arrays, **names)), KNOWN)


def test_unknown_names_can_be_mapped():
    arrays = renamed(flat(KNOWN, "next_observations"), rewards="pay")
    arrays["left"], arrays["right"] = np.split(arrays.pop("observations"), [1], axis=1)
    assert_holds(load(arrays, columns={"reward": "pay", "obs": ["left", "right"]}), without_finals(KNOWN))


def test_done_includes_the_time_limit_and_masks_tell_them_apart():
    arrays = flat(KNOWN)
    terminals = arrays.pop("terminals")
    arrays["dones"] = terminals | arrays["timeouts"]
    assert_holds(load(arrays), KNOWN)
    del arrays["timeouts"]
    assert_holds(load(arrays | {"masks": ~terminals}), KNOWN)
    assert_holds(load(renamed(arrays, dones="terminals") | {"masks": ~terminals}), KNOWN)


def test_a_flag_at_the_commonest_and_greatest_length_is_a_time_limit():
    known = episodes((6, 3, 6, 4), (False, True, False, True))
    arrays = flat(known)
    arrays["terminals"] |= arrays["timeouts"]
    assert_holds(store := load(arrays), known)
    assert warns(store, "flagged as terminal too")
    del arrays["timeouts"]
    assert_holds(store := load(arrays), known)
    assert warns(store, "2 of 4 episodes are flagged as terminal at step 6")
    assert load(arrays, horizon=7).terminated.all()


def test_a_terminal_that_falls_on_the_time_limit_stays_one():
    known = episodes((6, 3, 6), (True, True, False))
    arrays = flat(known)
    arrays["timeouts"][5] = True
    assert_holds(load(arrays), known)


def test_terminals_at_one_length_are_believed_beside_a_column_of_timeouts():
    assert load(flat(episodes((4, 4, 4), (True,) * 3))).terminated.all()


def test_one_more_observation_in_each_episode_or_in_the_file():
    arrays = flat(KNOWN, "next_observations")
    each = np.concatenate([[*episode.observations, episode.final_observation] for episode in KNOWN])
    assert_holds(load(arrays | {"observations": each}), KNOWN)
    assert_holds(load(arrays | {"observations": each, "is_last": np.zeros(18, bool)}), KNOWN)
    once = np.concatenate([arrays["observations"], each[-1:]])
    assert_holds(load(arrays | {"observations": once}), without_finals(KNOWN))
    assert_holds(load(flat(KNOWN[:1], "next_observations") | {"observations": each[:6]}), KNOWN[:1])
    with pytest.raises(dingen.UserError, match="different lengths: 21 observations, 18 actions"):
        load(arrays | {"observations": each[:-1]})


@pytest.mark.parametrize("left_out", [(), ("next_observations",)])
def test_doubled_flags_end_one_episode(left_out):
    arrays = flat(KNOWN, *left_out)
    arrays["terminals"] |= np.roll(arrays["terminals"], -1)
    assert_holds(store := load(arrays), without_finals(KNOWN) if left_out else KNOWN)
    assert warns(store, "2 episodes have an end flag on two or more rows")


@pytest.mark.parametrize("left_out", [(), ("next_observations",)])
def test_an_episode_of_one_step_is_no_doubled_flag(left_out):
    known = episodes((5, 1, 4, 3), (True,) * 4)
    assert_holds(load(flat(known, *left_out)), without_finals(known) if left_out else known)


def test_rows_after_the_last_flag_are_left_out():
    store = load({key: rows[:-1] for key, rows in flat(KNOWN).items()})
    assert_holds(store, KNOWN[:-1])
    assert warns(store, "3 trailing rows")


def test_breaks_in_the_next_observations_are_ends():
    store = load(flat(KNOWN, *NO_FLAGS))
    assert_holds(store, truncated(KNOWN))
    assert store.provenance.split_by == "breaks in next_observations"
    assert warns(store, "Nothing tells termination from truncation")
    assert_holds(store := load(flat(KNOWN, "timeouts")), KNOWN)
    assert store.provenance.split_by == "terminals and breaks in next_observations"


def test_with_nothing_to_go_by_the_horizon_is_asked_for():
    known = episodes((4, 4, 4, 2), (False,) * 4)
    arrays = flat(known, *NO_FLAGS, "next_observations")
    for unmarked in (arrays, arrays | {"terminals": np.zeros(14)}):
        with pytest.raises(dingen.UserError, match=r"does not say where episodes end.*--horizon"):
            load(unmarked)
    assert_holds(store := load(arrays, horizon=4), without_finals(known[:3]))
    assert (store.provenance.split_by, warns(store, "2 trailing rows")) == ("a horizon of 4", True)
    with pytest.raises(dingen.UserError, match=r"log\.npz.*horizon is 40"):
        load(arrays, horizon=40)


def test_the_horizon_counts_from_each_terminal():
    known = episodes((4, 2, 4, 4, 3), (False, True, False, False, True))
    assert_holds(load(flat(known, "timeouts", "next_observations"), horizon=4), without_finals(known))


def test_a_horizon_within_an_unbroken_walk_keeps_the_final_observations():
    (walk,) = episodes([6], [False])
    store = load(flat([walk], *NO_FLAGS), horizon=3)
    np.testing.assert_equal(store.final_observations, [walk.observations[3], walk.final_observation])
    assert warns(load(flat([walk], *NO_FLAGS)), "never breaks")


def test_episode_starts_with_the_returns_as_a_check():
    arrays = flat(KNOWN, "next_observations")
    starts = np.roll(arrays.pop("terminals") | arrays.pop("timeouts"), 1)
    returns = np.array([episode.rewards.sum() for episode in KNOWN])
    arrays |= {"episode_starts": starts, "episode_returns": returns}
    assert_holds(store := load(arrays), truncated(without_finals(KNOWN)))
    assert not warns(store, "episode_returns")
    assert warns(load(arrays | {"episode_returns": returns + 1}), "episode_returns")
    assert load(arrays, horizon=6).terminated.tolist() == [True, True, False, True]


def test_stored_lengths():
    arrays = flat(KNOWN, *NO_FLAGS, "next_observations")
    assert_holds(load(arrays | {"traj_lengths": [5, 3, 6, 4]}), truncated(without_finals(KNOWN)))
    with pytest.raises(dingen.UserError, match="traj_lengths adds up to 8, but there are 18"):
        load(arrays | {"traj_lengths": [5, 3]})


def interleaved(streams, turn):
    logs = [
        flat(own) | {"env": np.full(sum(len(e.rewards) for e in own), i)} for i, own in enumerate(streams)
    ]
    order = np.argsort(
        np.concatenate([np.arange(len(log["rewards"])) // turn for log in logs]), kind="stable"
    )
    return {key: np.concatenate([log[key] for log in logs])[order] for key in logs[0]}


def by_first_reward(known):
    return sorted(known, key=lambda episode: episode.rewards[0])


@given(
    st.integers(2, 4), st.integers(1, 3), st.sampled_from(["env", "next_observations"]), st.integers(0, 99)
)
def test_parallel_environments_are_parted(count, turn, left_out, seed):
    streams = [
        episodes(np.roll([7, 4, 9], i), (True, False, i > 0), seed=10 * seed + i) for i in range(count)
    ]
    arrays = interleaved(streams, turn)
    del arrays[left_out]
    store, known = load(arrays), [episode for own in streams for episode in own]
    assert warns(store, "interleaved")
    read = dingen.EpisodeStore.from_episodes(by_first_reward(store))
    assert_holds(read, by_first_reward(known if left_out == "env" else without_finals(known)))


def test_each_parallel_environments_unfinished_end_is_left_out():
    streams = [episodes((6, 6), (False, False), seed) for seed in (0, 1)]
    arrays = {key: rows[:-4] for key, rows in interleaved(streams, 1).items() if key != "env"}
    assert_holds(store := load(arrays), [streams[0][0], streams[1][0]])
    assert warns(store, "8 trailing rows")


def test_equal_observations_are_linked_forwards_and_said_to_be_unsure():
    walk = np.array([[0.0], [1], [0], [2], [3]], dtype=np.float32)
    twin = dingen.Episode(walk[:-1], walk[:-1], np.arange(4.0), 0, True, walk[-1])
    arrays = interleaved(
        [[twin], [replace(twin, observations=walk[:-1] + 9, final_observation=walk[-1] + 9)]], 1
    )
    store = load({key: rows for key, rows in arrays.items() if key != "env"})
    assert store.observations[:, 0].tolist() == [0, 1, 0, 2, 9, 10, 9, 11]
    assert warns(store, "several rows matched")


def test_shuffled_rows_are_put_back():
    order = np.random.default_rng(0).permutation(18)
    arrays = flat(KNOWN) | {"episode": np.repeat(range(4), [5, 3, 6, 4])}
    arrays["step"] = np.concatenate([range(len(episode.rewards)) for episode in KNOWN])
    for left_out in (["next_observations"], ["episode", "step"]):
        store = load({key: rows[order] for key, rows in arrays.items() if key not in left_out})
        known = by_first_reward(KNOWN if "step" in left_out else without_finals(KNOWN))
        assert_holds(dingen.EpisodeStore.from_episodes(by_first_reward(store)), known)


def test_unrelated_transitions_keep_their_own_next_observations():
    arrays = {key: rows[::2] for key, rows in flat(episodes([20], [False])).items()}
    store = load(arrays)
    np.testing.assert_equal(store.final_observations, arrays["next_observations"])
    assert warns(store, "separate transitions")


def test_the_observation_after_an_automatic_reset_is_no_final_one():
    arrays = flat(known := episodes((3, 4, 5), (False,) * 3))
    arrays["next_observations"][:-1] = arrays["observations"][1:]
    assert_holds(store := load(arrays), without_finals(known))
    assert warns(store, "automatic reset")


def test_an_episode_number_that_is_used_again_is_cut_by_the_flags():
    store = load(flat(KNOWN) | {"episode": np.repeat([0, 1, 0, 1], [5, 3, 6, 4])})
    assert_holds(store, [KNOWN[index] for index in (0, 2, 1, 3)])
    assert warns(store, "2 end flags lie inside")


def test_a_step_counter_that_restarts():
    steps = np.concatenate([range(len(episode.rewards)) for episode in KNOWN])
    store = load(flat(KNOWN, *NO_FLAGS, "next_observations") | {"t": steps})
    assert_holds(store, truncated(without_finals(KNOWN)))


def test_arrays_of_time_by_environment():
    streams = [episodes((3, 4), (True, False), seed) for seed in (0, 1)]
    for axis in (0, 1):
        arrays = {key: np.stack([flat(own)[key] for own in streams], axis) for key in flat(KNOWN)}
        assert_holds(store := load(arrays), streams[0] + streams[1])
        assert warns(store, "first axis is time" if axis else "2 runs of 7 steps")
