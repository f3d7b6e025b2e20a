"""Writing datasets, and trading them with the real `minari` package."""

from pathlib import Path
from tempfile import TemporaryDirectory

import gymnasium
import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, strategies as st
from minari.cli import app
from minari.data_collector import EpisodeBuffer
from typer.testing import CliRunner

import dingen
from dingen.data.load import suggested_env
from tests.support.logs import assert_holds, episodes, flat, write

KNOWN = episodes()
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


@st.composite
def stores(draw):
    shape, parts = draw(st.sampled_from([((1,), ()), ((2, 2), ()), ((3,), (("a/b", (2,)), ("c", ())))]))
    has_final, discrete, rng = (
        draw(st.booleans()),
        draw(st.booleans()),
        np.random.default_rng(draw(st.integers(0, 99))),
    )
    kinds = st.tuples(st.integers(1, 6), st.integers(0, 4), st.booleans(), st.booleans())
    made = [
        dingen.Episode(
            rng.random((length, *shape)),
            rng.integers(3, size=length) if discrete else rng.random((length, 2)),
            rng.random(length),
            task,
            terminated,
            rng.random(shape) if has_final else None,
            is_prompt,
        )
        for length, task, terminated, is_prompt in draw(st.lists(kinds, min_size=1, max_size=6))
    ]
    facts = dict(discrete=discrete, observation_parts=parts, env_id="Hopper-v5", reference_scores=(-1.0, 2.0))
    return dingen.EpisodeStore.from_episodes(made).described(**facts), facts


@pytest.mark.parametrize("name", ["dingen", "d4rl", "minari"])
@given(stores())
def test_random_episodes_survive_each_format(name, case):
    store, facts = case
    with TemporaryDirectory() as folder:
        dingen.save_dataset(store, Path(folder, "data"), name)
        read = dingen.load_dataset(Path(folder, "data"))
        assert_holds(read, list(store))
        assert (read.provenance.format, read.provenance.warnings) == (name, ())
        assert {key: getattr(read.provenance, key) for key in facts} == facts


@given(stores())
def test_minari_loads_what_dingen_writes(case):
    store, _ = case
    with TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINARI_DATASETS_PATH", folder)
        dingen.save_dataset(store, Path(folder, "mine", "walk-v0"), "minari")
        loaded = minari.load_dataset("mine/walk-v0")
        assert (loaded.id, loaded.total_steps, loaded.env_spec.id) == (
            "mine/walk-v0",
            len(store.rewards),
            "Hopper-v5",
        )
        for theirs, ours in zip(loaded.iterate_episodes(), store, strict=True):
            seen = theirs.observations
            seen = np.column_stack([seen["a"]["b"], seen["c"]]) if isinstance(seen, dict) else seen
            np.testing.assert_equal((seen[:-1], theirs.rewards), (ours.observations, ours.rewards))
            assert all(action in loaded.action_space for action in theirs.actions)
            assert (theirs.terminations[-1], theirs.truncations[-1]) == (ours.terminated, not ours.terminated)


def test_minari_lists_what_dingen_writes_or_a_warning_says_why_not(monkeypatch, caplog):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("root").absolute()))
    store = dingen.load_dataset(write("a.npz", flat(KNOWN)))
    for name, is_listed in (("mine/walk-v0", True), ("walk", False), ("a/walk-v0", False)):
        caplog.clear()
        dingen.save_dataset(store, Path("root", name), "minari")
        assert (CliRunner().invoke(app, ["list", "local"]).exit_code == 0) == is_listed
        assert ("cannot list" in caplog.text) != is_listed
        Path("root", name).rename(name.replace("/", "_"))


def test_an_env_whose_arguments_are_not_json_is_still_named(monkeypatch):
    entry = gymnasium.envs.registration.EnvSpec("Odd-v0", "odd:Env", kwargs={"goal": np.ones(2)})
    monkeypatch.setitem(gymnasium.registry, entry.id, entry)
    store = dingen.load_dataset(write("a.npz", flat(KNOWN))).described(env_id=entry.id)
    dingen.save_dataset(store, "odd", "minari")
    assert minari.MinariDataset("odd/data").env_spec is None
    assert suggested_env("odd")["id"] == entry.id


def test_the_d4rl_layout_is_d4rls(cli):
    assert cli("data", "convert", write("a.csv", flat(KNOWN)), "out/b.hdf5", "--to", "d4rl").exit_code == 0
    with h5py.File("out/b.hdf5") as file:
        np.testing.assert_equal({key: file[key][:] for key in file}, flat(KNOWN))


def made_by_minari(storage, observation_space, observe, monkeypatch, action_space=None):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("root").absolute()))
    known = episodes([2, 3] * 6, [True, False] * 6)
    buffers = []
    for episode in known:
        rows = flat([episode])
        buffers.append(
            EpisodeBuffer(
                observations=observe(np.concatenate([episode.observations, [episode.final_observation]])),
                actions=(episode.rewards > 0).astype(int) if action_space else episode.actions,
                rewards=episode.rewards,
                terminations=rows["terminals"],
                truncations=rows["timeouts"],
            )
        )
    both = dict(observation_space=observation_space, action_space=action_space or spaces.Box(-9, 9, (2,)))
    minari.create_dataset_from_buffers("lab/walk-v1", buffers, **both, data_format=storage)
    return dingen.load_dataset("lab/walk-v1"), known


@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
class TestWhatMinariWrites:
    def test_nested_observations(self, storage, monkeypatch):
        one = spaces.Box(-9, 9, (1, 1))
        space = spaces.Dict({"b": spaces.Tuple([one, one]), "a": spaces.Box(-9, 9, (1,))})

        def observe(rows):
            return {"b": (rows[:, 1, None, None], rows[:, 2, None, None]), "a": rows[:, :1]}

        store, known = made_by_minari(storage, space, observe, monkeypatch)
        assert_holds(store, known)
        assert store.provenance.observation_parts == (("a", (1,)), ("b/0", (1, 1)), ("b/1", (1, 1)))

    @pytest.mark.parametrize("space", [spaces.MultiBinary((2, 3)), spaces.MultiDiscrete(np.full((2, 3), 2))])
    def test_grids_of_whole_numbers(self, storage, space, monkeypatch):
        grid = np.eye(2, 3, dtype=space.dtype)
        store, _ = made_by_minari(storage, space, lambda rows: np.stack([grid] * len(rows)), monkeypatch)
        assert store.observations[0].tolist() == grid.tolist()

    def test_jpeg_images_and_discrete_actions(self, storage, monkeypatch):
        def observe(rows):
            return np.full((len(rows), 32, 32, 3), 40 * np.arange(len(rows))[:, None, None, None], np.uint8)

        space = spaces.Box(0, 255, (32, 32, 3), np.uint8)
        store, known = made_by_minari(storage, space, observe, monkeypatch, spaces.Discrete(2))
        assert store[1].observations.mean((1, 2, 3)) == pytest.approx([0, 40, 80], abs=2)
        assert (store.observations.shape[1:], store.provenance.discrete) == ((32, 32, 3), True)
        assert store[1].actions[:, 0].tolist() == (known[1].rewards > 0).tolist()


@pytest.mark.parametrize(
    ("words", "message"),
    [(["a.npz", "--to", "d4rl"], "already exists"), (["b", "--to", "csv"], "Choose from: d4rl, d")],
)
def test_a_conversion_that_cannot_be_done_changes_nothing(words, message, cli):
    before = write("a.npz", flat(KNOWN)).read_bytes()
    outcome = cli("data", "convert", "a.npz", *words)
    assert (outcome.exit_code, message in outcome.stderr) == (2, True)
    assert [(path.name, path.read_bytes()) for path in Path().iterdir()] == [("a.npz", before)]
