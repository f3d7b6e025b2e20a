"""The config of a run that a benchmark assembles by itself."""

from collections.abc import Mapping
from typing import Any

from dingen.config.load import ConfigSource
from dingen.config.schema import RunConfig
from dingen.modes.launch import plan


def planned_config(source: ConfigSource, overrides: Mapping[str, Any]) -> RunConfig:
    """Return what `serial_pipeline` would run."""
    (job,) = plan("serial_pipeline", source, [], overrides, None, False)
    return job.config
