import gc
import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import dingen
import tests.support.hooks
import tests.support.images
import tests.support.spot  # noqa: F401
from dingen.cli.main import main
from dingen.config.load import executed_files
from dingen.registry import REGISTRIES
from dingen.registry.plugins import imported_by_name
from tests.support.language import write_tiny_model
from tests.support.toy import toy_config

ROOT = Path(__file__).parent.parent
IMPORT_PATH = [ROOT, ROOT / "tests" / "support" / "quick_exit"]
# Dependencies may have been installed into a folder, with pip's --target.
IMPORT_PATH += [
    Path(folder).absolute() for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder
]

# The GPU's tests run without it.
with suppress(ModuleNotFoundError):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        max_examples=30,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
    )
    settings.load_profile("seeded")


def pytest_configure():
    # At Python's own threshold, collecting garbage takes a tenth of the time of imports and traces.
    gc.set_threshold(50_000)


def pytest_collection_finish():
    # Otherwise each full collection walks every library that any test imports.
    gc.freeze()


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def isolated(tmp_path, cache, monkeypatch):
    """Each test works in an empty folder, and what its config files register ends with it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DINGEN_CACHE", str(cache))
    # No test reads the user's own datasets or reaches D4RL's host.
    monkeypatch.setenv("D4RL_DATASET_DIR", str(cache / "d4rl"))
    monkeypatch.setenv("DINGEN_D4RL_URL", (cache / "no mirror").as_uri())
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(cache / "minari"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, IMPORT_PATH)))
    monkeypatch.setattr(sys, "path", list(sys.path))
    executed_files.clear()
    imported_by_name.clear()
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    before = {kind: set(registry.names()) for kind, registry in REGISTRIES.items()}
    yield
    torch.set_num_threads(threads)
    for kind, registry in REGISTRIES.items():
        for name in set(registry.names()) - before[kind]:
            del registry._modules[name]
            registry._entries.pop(name, None)


@pytest.fixture(autouse=True)
def blank_charts(request, monkeypatch):
    """Drawing takes longer than most tests' training, so only the tests of reports do it."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr("dingen.report.page.draw", lambda chart: b"")


@pytest.fixture
def repository():
    return ROOT


@pytest.fixture
def real_data():
    folder = os.environ.get("DINGEN_TEST_DATA")
    if not folder:
        pytest.skip("DINGEN_TEST_DATA is not set")
    return ROOT / folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def toy_file(tmp_path):
    path = tmp_path / "toy.json"
    path.write_text(json.dumps(toy_config()))
    return path


@pytest.fixture
def train(tmp_path):
    """Train the toy config into a folder of the given name."""

    def run(name="run", overrides=None, **options):
        return dingen.serial_pipeline(toy_config(), overrides=overrides, run_dir=tmp_path / name, **options)

    return run


@pytest.fixture
def cli():
    """Run the command in this process. An exception that it does not handle fails the test."""
    return lambda *words: CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)


@pytest.fixture
def python():
    """Run Python in a new process that can import the tests' components and any folders in `path`."""

    def run(*words, path=(), wait=True, timeout=300):
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [*path, *IMPORT_PATH]))}
        command = [sys.executable, *map(str, words)]
        if wait:
            return subprocess.run(
                command, env=env, capture_output=True, text=True, timeout=timeout, check=False
            )
        return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    return run
