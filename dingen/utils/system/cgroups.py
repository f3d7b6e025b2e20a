"""What containers and job schedulers allow this process."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MOUNT, _MEMBERSHIPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def limits_in(*files: str, controller: str = "") -> Iterator[list[int]]:
    """Yield the numbers in these files, for its group and each above it that sets them.

    Version 1 of cgroups has a tree for each `controller`, and version 2 one for all.
    """
    groups = [Path("/")]
    with suppress(OSError):
        groups += [Path(line.split(":", 2)[2]) for line in _MEMBERSHIPS.read_text().splitlines()]
    for level in {level for group in groups for level in (group, *group.parents)}:
        folder = Path(f"{_MOUNT / controller}{level}")
        with suppress(OSError, ValueError):
            yield [int(word) for file in files for word in (folder / file).read_text().split()]
