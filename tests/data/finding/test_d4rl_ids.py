"""D4RL's ids: the table, the cache, downloads from a server on loopback, and the package's own envs."""

import importlib.util
import json
import runpy
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest

import dingen
from dingen.data.finding.d4rl_ids import DATASETS
from dingen.tasks.control.d4rl import OldGymEnv
from tests.support.logs import warns, write

ID, FILE = "hopper-medium-v2", Path("cache", "hopper_medium-v2.hdf5")


def hopper_rows(steps=60):
    rng = np.random.default_rng(0)
    rows = {
        "observations": rng.random((steps, 11)),
        "actions": rng.random((steps, 3)),
        "rewards": np.ones(steps),
    }
    return rows | {"terminals": np.zeros(steps), "timeouts": np.arange(steps) % 20 == 19}


@pytest.fixture
def server(monkeypatch):
    """Serves one file. Each request takes the next of `faults`: a status, "cut" or "page"."""
    state = SimpleNamespace(content=write("source.hdf5", hopper_rows()).read_bytes(), faults=[], requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append((self.path, self.headers["Range"], FILE.exists()))
            fault = state.faults.pop(0) if state.faults else None
            start = int((self.headers["Range"] or "bytes=0-")[6:-1])
            body = b"<html>Moved</html>" if fault == "page" else state.content[start:]
            self.send_response(fault if isinstance(fault, int) else 206 if start else 200)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body[:1000] if fault == "cut" else body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("DINGEN_D4RL_URL", f"http://127.0.0.1:{httpd.server_port}/files")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("D4RL_DATASET_DIR", str(FILE.parent.absolute()))
        monkeypatch.setattr("dingen.data.finding.download.FIRST_PAUSE_SECONDS", 0)
        yield state
        httpd.shutdown()


def test_ids_urls_and_scores_are_those_of_the_d4rl_package(monkeypatch):
    if (package := importlib.util.find_spec("d4rl")) is None:
        pytest.skip("needs `pip install --no-deps d4rl`")
    monkeypatch.delenv("DINGEN_D4RL_URL", raising=False)
    table = runpy.run_path(str(Path(package.origin).with_name("infos.py")))
    theirs = {
        name: (table["DATASET_URLS"][name], (table["REF_MIN_SCORE"][name], table["REF_MAX_SCORE"][name]))
        for name in table["DATASET_URLS"].keys() & table["REF_MIN_SCORE"].keys()
        if not name.startswith(("bullet", "carla", "flow", "minigrid", "maze2d-open"))
    }
    assert {name: (own.url, own.reference_scores) for name, own in DATASETS.items()} == theirs


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize(
    ("robot", "size"), [("hopper", 11), ("halfcheetah", 17), ("walker2d", 17), ("ant", 111)]
)
def test_an_ids_env_has_the_observations_of_its_data(robot, size):
    known = DATASETS[f"{robot}-expert-v2"]
    assert gymnasium.make(known.env_id, **known.env_options).observation_space.shape == (size,)


def test_a_download_is_retried_and_resumed_and_then_cached(server, cli):
    server.faults = [503, "cut", "cut"]
    outcome = cli("data", "info", ID, "--json")
    assert json.loads(outcome.stdout)["episodes"] == 3
    assert "Downloading hopper_medium-v2.hdf5: 100%" in outcome.stderr
    assert FILE.read_bytes() == server.content
    dingen.load_dataset(ID)
    address = "/files/gym_mujoco_v2/hopper_medium-v2.hdf5"
    assert server.requests == [(address, part, False) for part in (None, None, "bytes=1000-", "bytes=2000-")]


@pytest.mark.parametrize(
    ("faults", "words"),
    [
        ([404], "answered 404"),
        ([500] * 4, "answered 500"),
        (["cut"] * 4, "closed after 4,000"),
        (["page"], "other than"),
    ],
)
def test_a_failed_download_leaves_nothing(faults, words, server):
    server.faults = list(faults)
    with pytest.raises(dingen.UserError, match=rf"{words}.*by hand to .*hopper_medium-v2\.hdf5"):
        dingen.load_dataset(ID)
    assert len(server.requests) == len(faults)
    assert [path for path in FILE.parent.iterdir() if path.suffix != ".lock"] == []


def test_a_cut_off_cached_file_is_kept_until_a_whole_one_has_come(server):
    FILE.parent.mkdir()
    FILE.write_bytes(server.content[:3000])
    server.faults = [404]
    with pytest.raises(dingen.UserError, match="is cut off"):
        dingen.load_dataset(ID)
    assert FILE.stat().st_size == 3000
    assert len(dingen.load_dataset(ID)) == 3


def test_the_usual_cache_and_the_time_limit_of_a_file_with_no_timeouts(server, monkeypatch):
    monkeypatch.delenv("D4RL_DATASET_DIR")
    monkeypatch.setenv("HOME", str(Path().absolute()))
    rows = hopper_rows(2100)
    del rows["timeouts"]
    write(".d4rl/datasets/hopper_medium.hdf5", rows)
    store = dingen.load_dataset("hopper-medium-v0")
    assert (store.lengths.tolist(), warns(store, "100 trailing"), server.requests) == ([1000, 1000], True, [])


def test_a_misspelt_id_is_corrected():
    with pytest.raises(dingen.UserError, match="Did you mean the D4RL id 'hopper-medium-v2'"):
        dingen.load_dataset("hoper-medium-v2")


@pytest.mark.parametrize("config", [{"policy": {"type": "bc"}}, "hopper_bc"])
def test_the_id_picks_the_env_and_the_normalised_score(config, server, cli):
    overrides = {"dataset.path": ID, "evaluator.episodes_per_task": 1}
    result = dingen.serial_pipeline(config, overrides=overrides, train_iter=2)
    assert result.normalised_score == pytest.approx(100 * (result.score + 20.272305) / 3254.572305)
    stored = json.loads((result.run_dir / "config.json").read_text())
    assert (stored["env"]["id"], stored["dataset"]["path"]) == ("Hopper-v5", ID)
    FILE.unlink()
    assert "normalised" in cli("-m", "eval", "--run-dir", result.run_dir).stdout
    assert len(server.requests) == 1


def test_another_robots_id_is_refused_although_the_shapes_agree(server):
    rows = hopper_rows() | {"observations": np.ones((60, 17)), "actions": np.ones((60, 6))}
    write(FILE.with_name("walker2d_medium-v2.hdf5"), rows)
    with pytest.raises(dingen.UserError, match="is from Walker2d-v5, but the env 'gym_halfcheetah'"):
        dingen.serial_pipeline("halfcheetah_bc", overrides={"dataset.path": "walker2d-medium-v2"})


class OldHopper:
    """Has the interface of gym 0.23, and reaches its time limit at the third step."""

    observation_space = SimpleNamespace(low=np.zeros(11), high=np.ones(11), dtype=np.float64)
    action_space = SimpleNamespace(low=-np.ones(3), high=np.ones(3), dtype=np.float64)
    spec = SimpleNamespace(id=ID, max_episode_steps=3)

    def seed(self, seed):
        self.steps = 0

    def reset(self):
        return np.zeros(11)

    def step(self, action):
        self.steps += 1
        return np.zeros(11), 2.0, self.steps == 3, {"TimeLimit.truncated": self.steps == 3}

    def close(self):
        pass


def test_the_d4rl_packages_envs_are_used_where_it_imports(server, monkeypatch):
    config = {"env": {"type": "d4rl"}, "dataset": {"path": ID}, "policy": {"type": "bc"}}
    monkeypatch.setitem(sys.modules, "d4rl", None)
    with pytest.raises(dingen.UserError, match=r"pip install 'dingen\[d4rl\]'"):
        dingen.serial_pipeline(config)
    monkeypatch.setitem(sys.modules, "d4rl", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "gym", SimpleNamespace(make=lambda name: {ID: OldHopper}[name]()))
    result = dingen.serial_pipeline(config, train_iter=2)
    assert (result.score, round(result.normalised_score, 2)) == (6.0, 0.81)
    env = OldGymEnv(OldHopper())
    env.reset(seed=0)
    assert [env.step(np.zeros(3))[2:4] for _ in range(3)] == [(False, False), (False, False), (False, True)]


def test_a_seed_decides_an_ant_mazes_start_and_goal():
    class OldAntMaze(OldHopper):
        """As in d4rl: the wrapper's `seed` does nothing, and the goal comes from the global generator."""

        def __init__(self):
            self.rng = np.random.default_rng()
            self.wrapped_env = SimpleNamespace(
                seed=lambda seed: vars(self).update(rng=np.random.default_rng(seed))
            )

        def reset(self):
            return np.array([self.rng.random(), np.random.uniform()])

    first, again, other = (OldGymEnv(OldAntMaze()).reset(seed=seed)[0] for seed in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).all()
    before = np.random.get_state()
    OldGymEnv(OldAntMaze()).reset(seed=3)
    np.testing.assert_equal(np.random.get_state(), before)
