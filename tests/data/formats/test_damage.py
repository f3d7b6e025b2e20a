"""Damaged and oversized files: a message with the file and the cause, and never a crash."""

import gzip
import io
import pickle
import runpy
import shutil
import sys
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import minari
import numpy as np
import pytest
from gymnasium.spaces import Box
from hypothesis import given, strategies as st
from minari.data_collector import EpisodeBuffer

import dingen
from tests.support.logs import as_dict, assert_holds, episodes, flat, macaw_rows, renamed, write

KNOWN = episodes()
ROWS = flat(KNOWN)
CONTAINERS = ["hdf5", "npz", "pkl", "csv", "parquet"]


def arrow_dataset(path):
    space = Box(-9, 9, (2,))
    buffer = EpisodeBuffer(
        None, None, None, np.ones((3, 2), "f"), np.ones((2, 2), "f"), [1, 2], [0, 1], [0, 0]
    )
    storage = minari.dataset.minari_storage.MinariStorage.new(
        path.absolute(), space, space, data_format="arrow"
    )
    storage.update_episodes([buffer])


WRITERS = {
    **{container: lambda path, container=container: write(path, ROWS, container) for container in CONTAINERS},
    **{
        name: lambda path, name=name: dingen.save_dataset(
            dingen.EpisodeStore.from_episodes(KNOWN), path, name
        )
        for name in ("dingen", "minari")
    },
    "arrow": arrow_dataset,
    "gzipped": lambda path: write(path, ROWS, "hdf5", compression="gzip"),
    "episode list": lambda path: write(path, [as_dict(episode) for episode in KNOWN], "pkl"),
    "macaw": lambda path: write(path, macaw_rows(KNOWN) | {"discount_factor": 0.99}, "hdf5"),
    "d3rlpy": lambda path: write(path, renamed(ROWS, timeouts="episode_terminals") | {"version": 1}, "hdf5"),
    "di-engine": lambda path: write(
        path, renamed(ROWS, observations="obs", actions="action", rewards="reward", terminals="done"), "hdf5"
    ),
    "meta_traj": lambda path: write(
        path, {key: np.ones((2, 3, 1)) for key in ("obs", "actions", "rewards", "mask")}, "hdf5"
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_damaged_copy_is_refused_by_name_or_read_into_a_sound_store(name):
    WRITERS[name](path := Path("sample"))
    assert len(dingen.load_dataset(path))
    files = {file: file.read_bytes() for file in ([path] if path.is_file() else sorted(path.rglob("*.*")))}

    @given(st.sampled_from(list(files)), st.integers(0, 2**32), st.sampled_from(["cut", "flip", "zero"]))
    def check(file, seed, kind):
        rng, content = np.random.default_rng(seed), bytearray(files[file])
        place = rng.integers(len(content))
        if kind == "cut":
            del content[place:]
        elif kind == "zero":
            content[place : place + 64] = bytes(len(content[place : place + 64]))
        else:
            content[place] ^= rng.integers(1, 256)
        file.write_bytes(content)
        try:
            store = dingen.load_dataset(path)
        except dingen.UserError as error:
            assert "sample" in str(error)
        else:
            assert len(store.observations) == len(store.actions) == len(store.rewards) == store.offsets[-1]
            assert store.lengths.min() > 0
        finally:
            file.write_bytes(files[file])

    check()


def assert_refused(cli, path, *words):
    outcome = cli("data", "info", path)
    assert (outcome.exit_code, outcome.stderr.count("\n")) == (2, 1), outcome.output
    for word in (str(path), *words):
        assert word in outcome.stderr


@pytest.mark.parametrize("container", CONTAINERS)
def test_each_fault_is_named_in_each_container(container, cli):
    path = Path(f"log.{container}")
    whole = write(path, ROWS).read_bytes()
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
    for content, word in (
        (b"", "is empty"),
        (whole[: len(whole) // 2], "cut off"),
        (pointer, "git lfs pull"),
    ):
        path.write_bytes(content)
        assert_refused(cli, path, word)
    assert_refused(cli, write(path, flat(KNOWN, "actions")), "no 'actions'")
    assert_refused(
        cli,
        write(path, ROWS | {"rewards": np.r_[np.ones(17), np.nan]}),
        "NaN",
        "reward",
        "19" if container == "csv" else "row 17",
    )
    assert_refused(cli, write(path, ROWS | {"terminals": np.full(18, 2)}), "true or false")
    if container not in ("csv", "parquet"):
        assert_refused(
            cli, write(path, ROWS | {"actions": ROWS["actions"][1:]}), "18 observations, 17 actions"
        )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (gzip.compress(bytes(range(256)), mtime=0), "compressed"),
        (b"<!DOCTYPE html>", "web page"),
        (bytes(range(256)), "The formats are: csv"),
    ],
)
def test_an_unknown_file_is_described(content, words, cli):
    Path("data").write_bytes(content)
    assert_refused(cli, "data", words)


def test_no_file_runs_code_or_reaches_another_file(cli):
    class Payload:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    assert_refused(cli, write("a.pkl", ROWS | {"rewards": Payload()}), "nothing in it was run")
    assert_refused(cli, write("a.npz", ROWS | {"rewards": np.array([Payload()])}), "nothing in it was run")
    write("other.hdf5", ROWS)
    with h5py.File(write("a.hdf5", flat(KNOWN, "rewards")), "a") as file:
        file["rewards"] = h5py.ExternalLink("other.hdf5", "rewards")
    assert_refused(cli, "a.hdf5", "rewards points to another file")
    assert not Path("ran").exists()


def declared_npz(path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (10**11, 3)}
    )
    with zipfile.ZipFile(path, "w") as archive:
        for key in ROWS:
            archive.writestr(f"{key}.npy", header.getvalue())


def declared_hdf5(path):
    with h5py.File(path, "w") as file:
        for key, rows in ROWS.items():
            file.create_dataset(key, (10**11, *rows.shape[1:]), rows.dtype, chunks=True)


def repeated_lists(path):
    rows = [0.0] * 1000
    for _ in range(3):
        rows = [rows] * 1000
    path.write_bytes(pickle.dumps(ROWS | {"observations": rows}))


@pytest.mark.parametrize("make", [declared_npz, declared_hdf5, repeated_lists])
def test_a_small_file_that_declares_terabytes_takes_no_memory(make, cli):
    make(Path("bomb"))
    dingen.load_dataset(write("warm.npz", ROWS))
    tracemalloc.start()
    assert_refused(cli, "bomb", "the limit is", "DINGEN_MEMORY_LIMIT")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5e6


@pytest.mark.parametrize("container", CONTAINERS)
def test_the_limit_is_adjustable_and_hdf5_is_read_past_it(container, cli, monkeypatch):
    known = episodes([200] * 4)
    path = write(f"log.{container}", flat(known))
    monkeypatch.setenv("DINGEN_MEMORY_LIMIT", "10 kB")
    if container == "hdf5":
        assert_holds(store := dingen.load_dataset(path), known)
        assert not store.observations.flags.writeable
        assert_holds(store.select(np.arange(4) != 1), [known[0], *known[2:]])
    else:
        assert_refused(cli, path, "the limit is 10.0 KB")
    monkeypatch.setenv("DINGEN_MEMORY_LIMIT", "1MB")
    assert_holds(dingen.load_dataset(path), known)
    monkeypatch.setenv("DINGEN_MEMORY_LIMIT", "plenty")
    assert "Set it to a size" in cli("data", "info", path).stderr


def test_a_file_whose_rows_are_in_order_is_cut_with_little_memory():
    rows = np.arange(200_000)
    with h5py.File("ordered.hdf5", "w") as file:
        file["observations"] = file["actions"] = np.float32(rows + 0.5)[:, None]
        file["rewards"], file["timeouts"] = np.float32(rows), rows % 1000 == 999
    dingen.load_dataset("ordered.hdf5")  # The first reading also imports.
    tracemalloc.start()
    store = dingen.load_dataset("ordered.hdf5")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # The columns take 12 bytes a row, and sorting would take 32 more.
    assert len(store) == 200 and peak < 32 * len(rows)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA bounds mapped memory on Linux only")
def test_a_file_of_twice_the_memory_allowed_converts_and_trains(python, repository, monkeypatch):
    monkeypatch.syspath_prepend(repository / "benchmarks")
    write_d4rl_file = runpy.run_path(str(repository / "benchmarks" / "loading.py"))["write_d4rl_file"]
    allowed = 10**9
    assert write_d4rl_file(Path("big.hdf5"), 20_000_000, None) > 2 * allowed
    limited = f"import resource as r; r.setrlimit(r.RLIMIT_DATA, ({allowed},) * 2); import dingen.__main__"
    train = "-m", "serial_pipeline", "-c", "hopper_iql", "--train-iter", 200, "-o", "pipeline.threads=1", "-o"
    for words in (
        ("data", "convert", "big.hdf5", "own"),
        (*train, "dataset.path=own"),
        (*train, "dataset.path=big.hdf5"),
    ):
        outcome = python("-c", limited, *words)
        assert outcome.returncode == 0, outcome.stderr
    assert len(dingen.load_dataset("own").rewards) == 20_000_000
    assert len(list(Path("runs").glob("*/report.html"))) == 2
    shutil.rmtree("own")
    Path("big.hdf5").unlink()
