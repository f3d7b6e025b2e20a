"""The loggers `wandb` and `mlflow`, against the real packages: offline, and on a local store."""

import io
import json
import os
import socket
import struct
import sys
from pathlib import Path

import pytest
from PIL import Image

import dingen
from dingen.config.validate import validate_config
from tests.support.files import metrics
from tests.support.toy import toy_config

WANDB = {"loggers.wandb": {"mode": "offline", "project": "walks", "tags": ["first"]}}
DEFAULT_EXPERIMENT = {"loggers.mlflow": {"experiment": "dingen"}}
HOOKS = "tests.support.hooks"
_BLOCK, _HEADER = 32768, 7


@pytest.fixture(scope="module", autouse=True)
def off_the_network(tmp_path_factory):
    home = str(tmp_path_factory.mktemp("trackers"))
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
            patch.delenv(name)
        variables = {
            "WANDB_MODE": "offline",
            "WANDB_ERROR_REPORTING": "false",
            **dict.fromkeys(("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), home),
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_ALLOW_FILE_STORE": "true",
            "DO_NOT_TRACK": "true",
            "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
            "MLFLOW_HTTP_REQUEST_TIMEOUT": "5",
        }
        for name, value in variables.items():
            patch.setenv(name, value)
        yield
        if wandb := sys.modules.get("wandb"):
            wandb.teardown()


@pytest.fixture(scope="module", params=["files", pytest.param("database", marks=pytest.mark.slow)])
def store(request, tmp_path_factory):
    """Making a database's tables takes seconds, so the quick tests use MLflow's store of plain files."""
    import mlflow

    folder = tmp_path_factory.mktemp("mlflow")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        is_database = request.param == "database"
        return mlflow.MlflowClient(
            f"sqlite:///{folder}/mlflow.db" if is_database else (folder / "files").as_uri()
        )


@pytest.fixture
def tracked(store, tmp_path):
    return {"loggers.mlflow": {"uri": store.tracking_uri, "experiment": tmp_path.name, "tags": {"a": "b"}}}


def runs_in(store, overrides):
    experiment = store.get_experiment_by_name(overrides["loggers.mlflow"]["experiment"])
    return store.search_runs([experiment.experiment_id])


def history(store, run, name):
    return sorted((point.step, point.value) for point in store.get_metric_history(run.info.run_id, name))


def losses(run_dir):
    return [(line["train_iter"], line["loss"]) for line in metrics(run_dir)]


def wandb_records(run_dir, kind):
    """Read what `wandb sync` would upload. Its files are LevelDB logs of protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    found = []
    for file in sorted(run_dir.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.parent.name):
        content, place, pending = file.read_bytes(), _HEADER, b""
        while place + _HEADER <= len(content):
            if (left := -place % _BLOCK) and left < _HEADER:
                place += left
                continue
            _, size, part = struct.unpack_from("<IHB", content, place)
            pending += content[place + _HEADER : (place := place + _HEADER + size)]
            if part in (1, 4):
                record, pending = Record.FromString(pending), b""
                found += [getattr(record, kind)] * record.HasField(kind)
    return found


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def wandb_rows(run_dir):
    return [as_dict(row.item) for row in wandb_records(run_dir, "history")]


def open_logger(name, settings):
    config = validate_config(toy_config() | {"loggers": {name: settings}})
    logger = dingen.LOGGER_REGISTRY.build(config.loggers[name])
    Path("run").mkdir(exist_ok=True)
    logger.open(Path("run"), config.to_dict(), 0)
    return logger


def png():
    Image.new("RGB", (4, 2), "red").save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def test_wandb_has_one_run_with_each_step_once_after_a_resume(train):
    # It fails after it has logged step 8, which it then does again from the checkpoint of step 6.
    with pytest.raises(dingen.TrainingError):
        train(overrides=WANDB | {"hooks.mishap": {"at": 9, "what": "nan"}})
    result = train(overrides=WANDB | {"hooks.mishap": {"at": 0}}, resume=True)
    rows, starts = wandb_rows(result.run_dir), wandb_records(result.run_dir, "run")
    assert [(row["train_iter"], row["loss"]) for row in rows] == losses(result.run_dir)
    assert ([row["_step"] for row in rows], rows[-1]["score"]) == ([4, 8, 12], result.score)
    assert len({start.run_id for start in starts}) == 1
    assert {(own.project, own.display_name, own.run_group, *own.tags) for own in starts} == {
        ("walks", "run", "toy", "first")
    }
    assert [end.exit_code for end in wandb_records(result.run_dir, "exit")] == [1, 0]
    sent = [as_dict(change.update) for change in wandb_records(result.run_dir, "config")]
    assert [own["policy"]["context_length"] for own in sent if "policy" in own] == [3, 3]
    assert result.score == train("untracked").score


def test_wandb_gets_a_picture_beside_the_line_of_its_step():
    logger = open_logger("wandb", {})
    logger.write({"train_iter": 4, "score": 0.5, "stage": "first", "diverged": None})
    logger.write_picture("Samples", png(), 4)
    logger.close()
    (row,) = wandb_rows(Path("run"))
    assert (row["_step"], row["score"], row["Samples.width"], row.keys() & {"stage", "diverged"}) == (
        4,
        0.5,
        4,
        set(),
    )


def test_mlflow_has_one_run_with_each_step_once_after_resumes(train, store, tracked):
    statuses = []
    for at, what, error in ((5, "SIGTERM", KeyboardInterrupt), (9, "nan", dingen.TrainingError)):
        with pytest.raises(error):
            train(overrides=tracked | {"hooks.mishap": {"at": at, "what": what}}, resume=True)
        statuses += [run.info.status for run in runs_in(store, tracked)]
    result = train(overrides=tracked | {"hooks.mishap": {"at": 0}}, resume=True)
    (run,) = runs_in(store, tracked)
    assert (*statuses, run.info.status, run.info.run_name) == ("KILLED", "FAILED", "FINISHED", "run")
    assert history(store, run, "loss") == losses(result.run_dir)
    assert history(store, run, "score") == [(12, result.score)]
    assert (run.data.params["policy.context_length"], run.data.params["hooks.mishap.at"]) == ("3", "5")
    assert (run.data.tags["a"], run.data.tags["resumed.hooks.mishap.at"]) == ("b", "0")
    assert not [key for key in run.data.params if key.startswith("loggers")]


def test_a_tracker_that_fails_loses_no_run_and_catches_up_on_resuming(train, store, tracked, caplog):
    log_batch = type(store).log_batch

    def until_step_8(client, run_id, metrics=(), **others):
        if any(metric.step >= 8 for metric in metrics):
            raise ConnectionError("the server is down")
        return log_batch(client, run_id, metrics, **others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(store), "log_batch", until_step_8)
        result = train(overrides=tracked)
    (run,) = runs_in(store, tracked)
    assert (result.status, run.info.status, len(history(store, run, "loss"))) == ("finished", "KILLED", 1)
    assert caplog.text.count("The logger 'mlflow' failed") == 1
    train(overrides=tracked, resume=True, train_iter=16)
    assert history(store, run, "loss") == losses(result.run_dir)

    store.delete_run(run.info.run_id)
    train(overrides=tracked, resume=True, train_iter=17)
    (run,) = runs_in(store, tracked)
    assert history(store, run, "loss") == losses(result.run_dir)


def test_mlflow_takes_pictures_and_any_name(store, tracked):
    logger = open_logger("mlflow", tracked["loggers.mlflow"])
    logger.write({"train_iter": 4, "evaluation/pass@4 (greedy)": 0.5, "stage": "first", "diverged": None})
    logger.write_picture("../Samples", png(), 4)
    logger.close()
    (run,) = runs_in(store, tracked)
    assert run.data.metrics == {"train_iter": 4, "evaluation/pass_4 _greedy_": 0.5}
    assert [file.path for file in store.list_artifacts(run.info.run_id, "_/Samples")] == [
        "_/Samples/iter_000000004.png"
    ]


@pytest.mark.slow
@pytest.mark.parametrize("store", ["database"], indirect=True)
def test_mlflows_default_database_is_found_again_from_another_folder(train, store, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(store.tracking_uri.removeprefix("sqlite:///")).parent)
    train(overrides={"loggers.mlflow": {}}, train_iter=4)
    monkeypatch.chdir(tmp_path)
    train(overrides={"loggers.mlflow": {}}, train_iter=8, resume=True)
    (run,) = runs_in(store, DEFAULT_EXPERIMENT)
    assert (history(store, run, "loss"), Path("mlflow.db").exists()) == (losses(tmp_path / "run"), False)


def test_a_server_that_is_down_at_the_start_is_named_without_its_password(cli, toy_file):
    # Bound but not listening, so the port is this test's own and refuses.
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        uri = f"http://me:secret@127.0.0.1:{port.getsockname()[1]}"
        outcome = cli("-m", "serial_pipeline", "-c", toy_file, "-o", f"loggers.mlflow.uri={uri}")
    assert (outcome.exit_code, "The logger 'mlflow' cannot start" in outcome.stderr) == (2, True)
    assert "secret" not in outcome.output


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_missing_extra_is_named_before_any_work(name, cli, toy_file, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    Path("grid.yaml").write_text(f"configs: [{toy_file.name}]")
    for mode, config in (("serial_pipeline", toy_file), ("benchmark", "grid.yaml")):
        outcome = cli("-m", mode, "-c", config, "-o", f"loggers.{name}={{}}")
        assert outcome.stderr.endswith(f"Run: pip install 'dingen[{name}]'\n")
        assert (outcome.exit_code, Path("runs").exists()) == (2, False)


@pytest.mark.slow
@pytest.mark.parametrize("store", ["database"], indirect=True)
def test_of_two_ranks_only_the_first_logs(python, toy_file, store, tracked):
    overrides = (f"-o{key}={json.dumps(value)}" for key, value in (tracked | WANDB).items())
    words = "-m", "distributed_pipeline", "--nproc", 2, "-c", toy_file, "--run-dir", "run", *overrides
    outcome = python("-m", "dingen", *words)
    assert outcome.returncode == 0, outcome.stderr
    (run,) = runs_in(store, tracked)
    assert history(store, run, "loss") == losses(Path("run"))
    assert [(row["train_iter"], row["loss"]) for row in wandb_rows(Path("run"))] == losses(Path("run"))
    assert len(list(Path("run/wandb").glob("offline-run-*"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("store", ["database"], indirect=True)
def test_no_step_is_missing_after_a_run_is_killed(python, toy_file, train, store, tracked, monkeypatch):
    # Otherwise the child would borrow this process's wandb service, which outlives it.
    monkeypatch.delenv("WANDB_SERVICE", raising=False)
    settings = tracked | WANDB | {"hooks.mishap": {"at": 9, "what": "SIGKILL", "import_names": [HOOKS]}}
    overrides = (f"-o{key}={json.dumps(value)}" for key, value in settings.items())
    outcome = python("-m", "dingen", "-m", "serial_pipeline", "-c", toy_file, "--run-dir", "run", *overrides)
    assert outcome.returncode == -9, outcome.stderr
    run_dir = train(overrides={"hooks.mishap.at": 0}, resume=True).run_dir
    (run,) = runs_in(store, tracked)
    assert history(store, run, "loss") == losses(run_dir)
    assert sorted({(row["_step"], row["loss"]) for row in wandb_rows(run_dir)}) == losses(run_dir)


@pytest.mark.slow
def test_cells_that_start_together_share_a_new_database(cli, toy_file):
    import mlflow

    Path("grid.yaml").write_text(f"configs: [{toy_file.name}]\nseeds: [0, 1]\nworkers: 2")
    outcome = cli("-m", "benchmark", "-c", "grid.yaml", "-o", "loggers.mlflow={}")
    assert outcome.exit_code == 0, outcome.output
    runs = runs_in(mlflow.MlflowClient(f"sqlite:///{Path.cwd()}/mlflow.db"), DEFAULT_EXPERIMENT)
    assert sorted(run.info.run_name for run in runs) == ["grid/toy/toy/seed0", "grid/toy/toy/seed1"]
