"""Loggers for experiment trackers: Weights & Biases and MLflow."""

import io
import json
import logging
import os
import re
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from filelock import FileLock
from PIL import Image
from pydantic import Field

from dingen.config.overrides import flatten
from dingen.errors import UserError
from dingen.registry import LOGGER_REGISTRY
from dingen.run.folder import DEFAULT_ROOT, RunFolder
from dingen.run.loggers import Logger
from dingen.run.result import Status
from dingen.utils.cache import digest_of
from dingen.utils.extras import import_extra
from dingen.utils.files import write_json

# Left alone, wandb waits for a dead server for ever, and the run's result is written only afterwards.
_UPLOAD_SECONDS = 120.0
# MLflow's own values stall training for minutes before a request fails.
_MLFLOW_PATIENCE = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}
_MLFLOW_STATUS = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
_LONGEST_MLFLOW_NAME, _LONGEST_MLFLOW_VALUE = 250, 6000
_SQLITE = "sqlite:///"

_log = logging.getLogger(__name__)


@dataclass
class Link:
    """What a run folder remembers of its tracked run."""

    id: str = ""
    train_iter: int = -1
    """The last line that the tracker is sure to have."""
    database: str = ""
    """The file that holds the tracked run, if one does."""


class Tracker(Logger):
    """Keeps one tracked run for a run folder, however often that is resumed."""

    class Config(Logger.Config):
        """Settings of every tracker."""

        name: str | None = Field(None, min_length=1)
        """The tracked run's name. By default, the run folder's path below runs/."""

    config: Config
    package: ClassVar[str]
    """The module, and the extra that installs it."""
    advice: ClassVar[str]
    """What to do when it cannot start."""
    buffers: ClassVar[bool] = False
    """Whether a crash can lose what was sent, which then counts only once it has closed."""

    @classmethod
    def check_installed(cls) -> None:
        """Name the extra if it is missing."""
        import_extra(cls.package, cls.package, f"The logger '{cls.package}'")

    def open(self, run_dir: Path, run_config: Mapping[str, Any], train_iter: int) -> None:
        """Start or continue the tracked run, and send the lines of metrics.jsonl that it lacks."""
        self._path = run_dir / "trackers" / f"{self.package}-{digest_of(*self._destination())[:8]}.json"
        self._link = Link()
        with suppress(OSError, ValueError, TypeError):
            self._link = Link(**json.loads(self._path.read_bytes()))
        self._path.parent.mkdir(exist_ok=True)
        self._status: Status = "failed"
        # A tracker's address may hold a password.
        settings = {key: value for key, value in run_config.items() if key != "loggers"}
        try:
            self._start(run_dir, self.config.name or _run_name(run_dir), settings)
            self._remember()
            for line in RunFolder(run_dir).read_metrics():
                if self._link.train_iter < line["train_iter"] <= train_iter:
                    self.write(line)
        except Exception as error:
            cause = re.sub(r"//[^/@\s]*@", "//", str(error).strip().partition("\n")[0]).rstrip(".")
            raise UserError(
                f"The logger '{self.package}' cannot start: {cause or type(error).__name__}. {self.advice} "
                "Then add --resume."
            ) from error

    def write(self, line: Mapping[str, Any]) -> None:
        """Send the line's numbers, unless a killed run sent them after its last checkpoint."""
        # A run that is resumed with another length can end before the place where it was killed.
        if line["train_iter"] <= self._link.train_iter and "score" not in line:
            return
        numbers = {name: value for name, value in line.items() if isinstance(value, int | float)}
        with self._sending():
            self._send(numbers, line["train_iter"])
            self._link.train_iter = max(self._link.train_iter, line["train_iter"])

    def write_picture(self, title: str, png: bytes, train_iter: int) -> None:
        """Send it as an image."""
        with self._sending():
            self._send_picture(title, png, train_iter)

    def on_end(self, is_finished: bool) -> None:
        """Note the status that `close` gives the tracked run."""
        self._status = "finished" if is_finished else "interrupted"

    @contextmanager
    def _sending(self) -> Iterator[None]:
        # If the block fails, tracking stops but training does not, so the run must not be shown as failed.
        status, self._status = self._status, "interrupted"
        yield
        if not self.buffers:
            self._remember()
        self._status = status

    def _remember(self) -> None:
        write_json(self._path, asdict(self._link))

    def _destination(self) -> tuple[str | None, ...]:
        """Return the settings that, when changed, call for another tracked run."""
        raise NotImplementedError

    def _start(self, run_dir: Path, name: str, settings: dict[str, Any]) -> None:
        raise NotImplementedError

    def _send(self, numbers: Mapping[str, float], train_iter: int) -> None:
        raise NotImplementedError

    def _send_picture(self, title: str, png: bytes, train_iter: int) -> None:
        raise NotImplementedError


@LOGGER_REGISTRY.register("wandb")
class WeightsAndBiases(Tracker):
    """Sends the config, the metrics and pictures to Weights & Biases. It needs the extra `wandb`."""

    class Config(Tracker.Config):
        """Settings of `wandb`."""

        project: str | None = Field(None, min_length=1)
        """By default WANDB_PROJECT, or else dingen."""
        entity: str | None = Field(None, min_length=1)
        """The user or team that owns the project. By default, wandb's own choice."""
        group: str | None = Field(None, min_length=1)
        """Runs of one group are drawn as one curve. By default WANDB_RUN_GROUP, or else exp_name."""
        tags: list[str] = Field(default_factory=list)
        """Labels to filter runs by."""
        mode: Literal["online", "offline"] | None = None
        """offline writes to wandb/ in the run folder, for `wandb sync`. By default WANDB_MODE, or online."""

    config: Config
    package = "wandb"
    buffers = True
    advice = "Check its settings and your login, or set loggers.wandb.mode=offline."

    def _destination(self) -> tuple[str | None, ...]:
        return self.config.entity, self.config.project

    def _start(self, run_dir: Path, name: str, settings: dict[str, Any]) -> None:
        import wandb

        config = self.config
        self._link.id = self._link.id or uuid.uuid4().hex[:16]
        self._remember()
        self._run = wandb.init(
            entity=config.entity,
            project=config.project or os.environ.get("WANDB_PROJECT") or "dingen",
            # wandb's own process may have another working folder.
            dir=run_dir.resolve(),
            id=self._link.id,
            name=name,
            tags=config.tags or None,
            group=config.group or os.environ.get("WANDB_RUN_GROUP") or settings["exp_name"],
            mode=config.mode,
            resume="allow",
            # A script's own wandb run is left as it is.
            reinit="create_new",
            settings=wandb.Settings(
                console="off", quiet=True, finish_timeout=_UPLOAD_SECONDS, finish_timeout_raises=True
            ),
        )
        self._run.config.update(settings, allow_val_change=True)

    def _send(self, numbers: Mapping[str, float], train_iter: int) -> None:
        # wandb takes each step once, so the row of an evaluation stays open for its pictures.
        self._run.log(dict(numbers), step=train_iter, commit="score" not in numbers)
        if "score" in numbers:
            self._run.summary["score"] = numbers["score"]

    def _send_picture(self, title: str, png: bytes, train_iter: int) -> None:
        import wandb

        self._run.log({_plain_name(title): wandb.Image(Image.open(io.BytesIO(png)))}, step=train_iter)

    def close(self) -> None:
        """Upload what is left."""
        self._run.summary["status"] = self._status
        self._run.finish(exit_code=int(self._status == "failed"))
        self._remember()


@LOGGER_REGISTRY.register("mlflow")
class MLflow(Tracker):
    """Sends the config, the metrics and pictures to MLflow. It needs the extra `mlflow`."""

    class Config(Tracker.Config):
        """Settings of `mlflow`."""

        uri: str | None = Field(None, min_length=1)
        """A server's address, or sqlite:///FILE. By default MLFLOW_TRACKING_URI, or else mlflow.db in the
        working folder."""
        experiment: str | None = Field(None, min_length=1)
        """It is created if need be. By default MLFLOW_EXPERIMENT_NAME, or else dingen."""
        tags: dict[str, str] = Field(default_factory=dict)
        """Labels to filter runs by, each with a value."""

    config: Config
    package = "mlflow"
    advice = "Check its settings. loggers.mlflow.uri is a running server's address, or sqlite:///FILE."

    def _destination(self) -> tuple[str | None, ...]:
        return self.config.uri, self.config.experiment

    def _start(self, run_dir: Path, name: str, settings: dict[str, Any]) -> None:
        import mlflow
        from mlflow.entities import Param, RunTag

        for variable, value in _MLFLOW_PATIENCE.items():
            os.environ.setdefault(variable, value)
        uri, database = self._store()
        # Cells that start together would each create a new database's tables.
        with FileLock(f"{database}.lock") if database else nullcontext():
            self._client = client = mlflow.MlflowClient(uri)
        if run := self._earlier_run():
            client.update_run(run.info.run_id, "RUNNING")
        else:
            run = client.create_run(self._experiment_id(), run_name=name)
            self._link = Link(run.info.run_id)
        self._link.database = database
        self._remember()
        known = run.data.params
        given = {
            _plain_name(key): (value if isinstance(value, str) else json.dumps(value))[:_LONGEST_MLFLOW_VALUE]
            for key, value in flatten(settings).items()
        }
        # MLflow lets no parameter change, as a run's length may.
        changed = {
            f"resumed.{key}": value
            for key, value in given.items()
            if known.get(key, value) != value or f"resumed.{key}" in run.data.tags
        }
        client.log_batch(
            self._link.id,
            params=[Param(key, value) for key, value in given.items() if key not in known],
            tags=[RunTag(key, value) for key, value in (self.config.tags | changed).items()],
            synchronous=True,
        )

    def _store(self) -> tuple[str, str]:
        """Return its URI, and its file if it has one. That is found again from any working folder."""
        import mlflow

        given = self.config.uri or os.environ.get("MLFLOW_TRACKING_URI")
        uri = given or mlflow.get_tracking_uri()
        if not uri.startswith(_SQLITE) or "?" in uri:
            return uri, ""
        file = uri.removeprefix(_SQLITE)
        if not (given and os.path.isabs(file)) and os.path.isfile(self._link.database):
            file = self._link.database
        file = os.path.abspath(os.path.expanduser(file))
        return _SQLITE + file, file

    def _earlier_run(self) -> Any:
        from mlflow.exceptions import MlflowException

        if not self._link.id:
            return None
        try:
            if (run := self._client.get_run(self._link.id)).info.lifecycle_stage == "active":
                return run
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        _log.warning("MLflow no longer has the run %s, so a new one gets its history.", self._link.id)
        return None

    def _experiment_id(self) -> str:
        from mlflow.exceptions import MlflowException

        name = self.config.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "dingen"
        if experiment := self._client.get_experiment_by_name(name):
            return experiment.experiment_id
        try:
            return self._client.create_experiment(name)
        except MlflowException:
            # Another cell of a grid may have been quicker.
            if experiment := self._client.get_experiment_by_name(name):
                return experiment.experiment_id
            raise

    def _send(self, numbers: Mapping[str, float], train_iter: int) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [Metric(_plain_name(name), value, now, train_iter) for name, value in numbers.items()]
        self._client.log_batch(self._link.id, metrics, synchronous=True)

    def _send_picture(self, title: str, png: bytes, train_iter: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, f"iter_{train_iter:09d}.png")).write_bytes(png)
            self._client.log_artifact(self._link.id, str(file), _plain_name(title))

    def close(self) -> None:
        """Give the tracked run its status."""
        self._client.set_terminated(self._link.id, _MLFLOW_STATUS[self._status])


def _run_name(run_dir: Path) -> str:
    """The cells of a grid differ only in the folders above their own."""
    path = run_dir.resolve()
    homes = [home for home in (DEFAULT_ROOT.resolve(), Path.cwd().resolve()) if home in path.parents]
    return (path.relative_to(homes[0]) if homes else path).as_posix()


def _plain_name(name: str) -> str:
    """Trackers make paths of names, and refuse most punctuation, as in pass@4."""
    parts = (re.sub(r"[^\w. -]", "_", part).strip(". ") or "_" for part in name.split("/"))
    return "/".join(parts)[:_LONGEST_MLFLOW_NAME]
