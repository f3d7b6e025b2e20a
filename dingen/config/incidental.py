"""The settings that change neither what a run learns nor how it is scored."""

from collections.abc import Iterable

# Moved data is known by its content.
INCIDENTAL = (
    "exp_name",
    "loggers",
    "dataset.path",
    "collector.workers",
    "collector.worker_timeout",
    "policy.learn.micro_batch_size",
    "policy.learn.cpu_micro_batch_size",
    *(f"pipeline.{key}" for key in ("type", "device", "threads", "shard", "gather_to_sample")),
    *(f"pipeline.{key}" for key in ("keep_checkpoints", "peer_timeout", "stall_timeout")),
    *(f"pipeline.{event}_freq" for event in ("log", "eval", "save")),
)


def is_among(key: str, names: Iterable[str]) -> bool:
    """Tell whether a dotted key is one of `names`, or lies in a section that one of them names."""
    return any(key == name or key.startswith(f"{name}.") for name in names)
