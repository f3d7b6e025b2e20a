"""Where a run's numbers go: metrics.jsonl, TensorBoard, and any tracker that a plugin adds."""

import io
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.summary import scalar

from dingen.config.base import Component
from dingen.registry import LOGGER_REGISTRY
from dingen.run.folder import RunFolder
from dingen.utils.files import write_text


class Logger(Component):
    """Is given each log step, on rank 0 alone. Name it under `loggers` in a config."""

    kind = "logger"

    class Config(Component.Config):
        """Settings of every logger."""

        enabled: bool = True
        """False turns it off. metrics.jsonl is always written, since the report is drawn from it."""

    def __init__(self, config: Config) -> None:
        self.config = config

    @classmethod
    def check_installed(cls) -> None:
        """Raise UserError if a package that it needs is missing."""

    def open(self, run_dir: Path, run_config: Mapping[str, Any], train_iter: int) -> None:
        """Begin. A resumed run is at `train_iter`, and will give the steps after it again."""

    def write(self, line: Mapping[str, Any]) -> None:
        """Record a line of metrics.jsonl: `train_iter`, `loss` and the rest."""
        raise self.not_written("write")

    def write_picture(self, title: str, png: bytes, train_iter: int) -> None:
        """Record a grid of images from an evaluation. By default it is ignored."""

    def on_end(self, is_finished: bool) -> None:
        """Hear, before `close`, that the run has finished or was stopped. One that fails does not call it."""

    def close(self) -> None:
        """Flush and release. It is called however the run ends."""


def check_loggers(sections: Mapping[str, Logger.Config]) -> None:
    """Raise UserError, before a run has a folder, if one of its loggers lacks a package."""
    for section in sections.values():
        if section.enabled:
            LOGGER_REGISTRY.get(section.type).check_installed()


@LOGGER_REGISTRY.register("jsonl")
class JsonLines(Logger):
    """Writes metrics.jsonl. Always on."""

    def open(self, run_dir: Path, run_config: Mapping[str, Any], train_iter: int) -> None:
        """Drop the lines past the iteration that the run resumes from."""
        folder = RunFolder(run_dir)
        kept = [line for line in folder.read_metrics() if line["train_iter"] <= train_iter]
        write_text(folder.metrics, "".join(json.dumps(line) + "\n" for line in kept))
        self._path = folder.metrics

    def write(self, line: Mapping[str, Any]) -> None:
        """Append the line."""
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")


@LOGGER_REGISTRY.register("tensorboard")
class TensorBoard(Logger):
    """Writes TensorBoard events to tb/. On unless it is disabled."""

    def open(self, run_dir: Path, run_config: Mapping[str, Any], train_iter: int) -> None:
        """Start a file of events that supersedes any after `train_iter`."""
        folder = RunFolder(run_dir).tensorboard
        folder.mkdir(exist_ok=True)
        # SummaryWriter writes from a thread, and blocks for good once a full disk has ended that thread.
        self._events = EventsWriter(str(folder / "events"), f".{os.getpid()}.{train_iter}")
        start = SessionLog(status=SessionLog.START)
        self._events.write_event(Event(wall_time=time.time(), file_version="brain.Event:2"))
        self._events.write_event(Event(wall_time=time.time(), step=train_iter + 1, session_log=start))

    def write(self, line: Mapping[str, Any]) -> None:
        """Add each number as a scalar."""
        for name, value in line.items():
            if name != "train_iter" and isinstance(value, int | float):
                event = Event(wall_time=time.time(), step=line["train_iter"], summary=scalar(name, value))
                self._events.write_event(event)
        self._events.flush()

    def write_picture(self, title: str, png: bytes, train_iter: int) -> None:
        """Add it as an image."""
        width, height = Image.open(io.BytesIO(png)).size
        image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=png)
        summary = Summary(value=[Summary.Value(tag=title, image=image)])
        self._events.write_event(Event(wall_time=time.time(), step=train_iter, summary=summary))
        self._events.flush()

    def close(self) -> None:
        """Close the file."""
        self._events.close()
