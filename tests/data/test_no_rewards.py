"""Demonstrations with no rewards: every layout opens, imitation trains, and the rest refuse."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import dingen
from tests.support.logs import as_dict, assert_holds, episodes, flat, warns, without_finals, write
from tests.support.policies import small_config

KNOWN = episodes()


def unrewarded(known):
    return [replace(episode, rewards=np.full(len(episode.rewards), np.nan)) for episode in known]


def entries(known):
    return [{key: rows for key, rows in as_dict(episode).items() if key != "rewards"} for episode in known]


def steps(known):
    arrays = flat(known, "rewards")
    return [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]


def write_lines(records):
    lines = (json.dumps({key: rows.tolist() for key, rows in record.items()}) for record in records)
    Path("log.jsonl").write_text("\n".join(lines))
    return "log.jsonl"


@pytest.mark.parametrize(
    "written",
    [
        *(
            lambda kind=kind: write(f"log.{kind}", flat(KNOWN, "rewards"))
            for kind in ("hdf5", "npz", "pkl", "csv", "parquet")
        ),
        lambda: write("log.pkl", entries(KNOWN)),
        lambda: write("log.pkl", steps(KNOWN)),
        lambda: write("log.pkl", {key: [e[key] for e in entries(KNOWN)] for key in entries(KNOWN)[0]}),
        lambda: write("log.pkl", {key: [s[key] for s in steps(KNOWN)] for key in steps(KNOWN)[0]}),
        lambda: write_lines(entries(KNOWN)),
        lambda: write_lines(steps(KNOWN)),
    ],
)
def test_each_layout_opens_with_nan_for_its_rewards(written):
    store = dingen.load_dataset(written())
    assert_holds(store, unrewarded(KNOWN))
    assert not store.has_rewards
    assert warns(store, "has no rewards")


def test_arrays_of_episodes_by_steps_are_parted():
    known = episodes((4, 4, 4), (False,) * 3)
    arrays = {key: np.stack([getattr(e, key) for e in known]) for key in ("observations", "actions")}
    assert_holds(dingen.load_dataset(write("log.npz", arrays)), unrewarded(without_finals(known)))


@pytest.mark.parametrize(
    ("observation", "shape"),
    [(np.ones((3, 6)), (3, 6)), (np.ones((3, 4, 4)), (3, 4, 4)), ({"a": np.ones(3), "b": np.ones(3)}, (6,))],
)
def test_a_step_whose_sizes_match_its_action_is_no_episode(observation, shape):
    rows = [{"obs": observation, "action": np.full(3, 0.5), "done": n % 4 == 3} for n in range(8)]
    store = dingen.load_dataset(write("log.pkl", rows))
    assert (store.lengths.tolist(), store.observations.shape[1:]) == ([4, 4], shape)


@pytest.mark.parametrize("more", [{}, {"episode": np.arange(6)}, {"episode_lengths": np.full(6, 5)}])
def test_arrays_of_episodes_with_discrete_actions_are_parted(more):
    arrays = {"observations": np.arange(120).reshape(6, 5, 4), "actions": np.arange(30).reshape(6, 5) % 2}
    store = dingen.load_dataset(write("log.npz", arrays | more))
    assert (store.lengths.tolist(), store.observations.shape, store.actions.shape) == (
        [5] * 6,
        (30, 4),
        (30, 1),
    )
    assert warns(store, "read as 6 episodes with 30 steps")


@pytest.mark.parametrize(
    ("records", "lengths"),
    [
        ([{"obs": np.arange(4), "action": np.arange(3), "episode": n} for n in range(2)], [3, 3]),
        ([{"obs": np.arange(4), "action": np.arange(3), "terminated": True}] * 2, [3, 3]),
        ([{"obs": np.ones((n, 2)), "action": np.full(n, 0.5)} for n in (1, 3, 2)], [1, 3, 2]),
        ([{"obs": np.full((4, 6), n), "action": np.ones(4), "episode": n // 3} for n in range(6)], [3, 3]),
    ],
)
def test_labels_flags_and_lengths_tell_episodes_from_steps(records, lengths):
    assert dingen.load_dataset(write("log.pkl", records)).lengths.tolist() == lengths


def test_no_episode_is_best():
    with pytest.raises(dingen.UserError, match="no episode is best"):
        dingen.EpisodeStore.from_episodes(unrewarded(KNOWN)).best(2)


def test_a_row_written_twice_is_left_out():
    rows = ["0,0,1.5,0.1", "0,1,2.5,0.2", "0,1,2.5,0.2", "0,2,3.5,0.3"]
    Path("log.csv").write_text("\n".join(["episode,step,obs_0,action_0", *rows, ""]))
    assert dingen.load_dataset("log.csv").observations.ravel().tolist() == [1.5, 2.5, 3.5]


@pytest.mark.parametrize("kind", ["dingen", "d4rl"])
def test_a_conversion_invents_no_rewards(kind):
    dingen.save_dataset(dingen.EpisodeStore.from_episodes(unrewarded(KNOWN)), "copy", kind)
    assert_holds(dingen.load_dataset("copy"), unrewarded(KNOWN))


def test_minari_cannot_hold_them():
    with pytest.raises(dingen.UserError, match="no 'rewards', which Minari's format needs"):
        dingen.save_dataset(dingen.EpisodeStore.from_episodes(unrewarded(KNOWN)), "copy", "minari")
    assert not Path("copy").exists()


def test_rewards_for_only_some_episodes_are_refused():
    with pytest.raises(dingen.UserError, match="NaN in rewards"):
        dingen.EpisodeStore.from_episodes([*unrewarded(KNOWN), *KNOWN])
    with pytest.raises(dingen.UserError, match="episode 1 has no 'rewards', unlike"):
        dingen.load_dataset(write("log.pkl", [as_dict(KNOWN[0]), *entries(KNOWN)]))
    first, *others = steps(KNOWN)
    with pytest.raises(dingen.UserError, match="entry 0 has no 'rewards', unlike"):
        dingen.load_dataset(write("log.pkl", [first, *(step | {"reward": 1.0} for step in others)]))
    write("logs/task_0.npz", flat(KNOWN))
    write("logs/task_1.npz", flat(KNOWN, "rewards"))
    with pytest.raises(dingen.UserError, match=r"task_1\.npz has no 'rewards', but task_0\.npz has"):
        dingen.load_dataset("logs")
    assert not dingen.load_dataset("logs", columns={"rewards": ""}).has_rewards


def test_info_gives_no_return(cli):
    path = write("log.csv", flat(KNOWN, "rewards"))
    assert json.loads(cli("data", "info", path, "--json").output)["mean_return"] is None
    assert "nan" not in cli("data", "info", path).output


def run_on_demonstrations(name, **overrides):
    """The toy's ten tasks, in which the right action is the first observation."""
    rng = np.random.default_rng(0)
    for task in range(10):
        seen = rng.uniform(-0.9, 0.9, (4, 12, 2))
        write(f"logs/task_{task}.pkl", [{"observations": rows, "actions": rows[:, :1]} for rows in seen])
    config = small_config(name) | {"dataset": {"path": "logs"}}
    return dingen.serial_pipeline(config, overrides=overrides, run_dir="run")


@pytest.mark.parametrize("env", [{}, {"env": None, "env.type": "logs"}])
@pytest.mark.parametrize("name", ["bc", "diffusion_bc"])
def test_imitation_trains_and_reports_no_nan(name, env):
    assert np.isfinite(run_on_demonstrations(name, **env).score)
    assert "NaN" not in Path("run/result.json").read_text()


@pytest.mark.parametrize("name", ["iql", "dt", "diffuser", "prompt_dt", "metadiffuser"])
def test_other_policies_refuse_by_name(name):
    with pytest.raises(dingen.UserError, match=f"logs has no 'rewards', which the policy '{name}' needs"):
        run_on_demonstrations(name)


def test_fqe_refuses():
    with pytest.raises(dingen.UserError, match="no 'rewards', which fqe needs"):
        run_on_demonstrations("bc", **{"evaluator": None, "evaluator.type": "fqe"})


def test_a_demonstration_must_have_the_rewards_that_are_read(train):
    policy = dingen.load_policy(train().run_dir)
    shown = dingen.Episode(np.zeros((5, 2)), np.zeros((5, 1)), np.full(5, np.nan))
    with pytest.raises(dingen.UserError, match="reads its demonstration's rewards"):
        policy.reset(shown)
