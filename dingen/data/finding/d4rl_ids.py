"""D4RL's dataset ids, with where each file is kept, its environment and its reference scores."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_HOST = "http://rail.eecs.berkeley.edu/datasets/offline_rl/"
MIRROR_VARIABLE = "DINGEN_D4RL_URL"

_RUNNERS = {
    "hopper": ("Hopper-v5", (-20.272305, 3234.3)),
    "halfcheetah": ("HalfCheetah-v5", (-280.178953, 12135.0)),
    "walker2d": ("Walker2d-v5", (1.629008, 4592.3)),
    # Ant-v5 leaves out six of the contact forces that the data has.
    "ant": ("Ant-v4", (-325.6, 3879.7)),
}
_HANDS = {
    "door": (200, (-56.512833, 2880.5693087298737)),
    "pen": (100, (96.262799, 3076.8331017826877)),
    "hammer": (200, (-274.856578, 12794.134825156867)),
    "relocate": (200, (-6.425911, 4233.877797728884)),
}
# Each maze's time limit, then its reference scores with sparse and with dense rewards.
_MAZES = {
    "umaze": (300, (23.85, 161.86), (68.537689, 193.66285642381482)),
    "medium": (600, (13.13, 277.39), (44.264742, 297.4552547777125)),
    "large": (800, (6.7, 273.99), (30.569041, 303.4857382709002)),
}
_KITCHENS = {
    "complete": "mini_kitchen_microwave_kettle_light_slider",
    "partial": "kitchen_microwave_kettle_light_slider",
    "mixed": "kitchen_microwave_kettle_bottomburner_light",
}


@dataclass(frozen=True)
class D4RLDataset:
    """One of D4RL's datasets."""

    location: str
    """The file's address below the host's folder."""
    reference_scores: tuple[float, float]
    time_limit: int
    env_id: str | None = None
    """The gymnasium environment with the same observations and actions, if there is one."""
    env_options: dict[str, Any] = field(default_factory=dict)

    @property
    def file_name(self) -> str:
        """Its name in D4RL's cache."""
        return self.location.rpartition("/")[2]

    @property
    def url(self) -> str:
        """Where to download it."""
        return (os.environ.get(MIRROR_VARIABLE) or _HOST).rstrip("/") + "/" + self.location

    @property
    def path(self) -> Path:
        """Where D4RL itself would keep it."""
        return Path(os.environ.get("D4RL_DATASET_DIR") or "~/.d4rl/datasets").expanduser() / self.file_name


# In D4RL's data the ant's contact forces are all zero, and the walker's feet differ in friction.
_LIKE_THE_OLD_SIMULATOR = {
    "ant": {"use_contact_forces": True, "contact_force_range": [0, 0]},
    "walker2d": {"xml_file": "walker2d.xml"},
}


def _runners() -> Iterator[tuple[str, D4RLDataset]]:
    for robot, (env_id, scores) in _RUNNERS.items():
        env: Any = env_id, _LIKE_THE_OLD_SIMULATOR.get(robot, {})
        for quality in ("random", "medium", "expert", "medium-replay", "medium-expert", "full-replay"):
            stem = f"{robot}_{quality.replace('-', '_')}"
            for version in ("v1", "v2"):
                location = f"gym_mujoco_{version}/{stem}-{version}.hdf5"
                yield f"{robot}-{quality}-{version}", D4RLDataset(location, scores, 1000, *env)
            if quality != "full-replay":
                stem = f"{robot.removesuffix('2d')}_mixed" if quality == "medium-replay" else stem
                yield f"{robot}-{quality}-v0", D4RLDataset(f"gym_mujoco/{stem}.hdf5", scores, 1000, *env)


def _hands() -> Iterator[tuple[str, D4RLDataset]]:
    first_names = {
        "human": "v0_demos_clipped",
        "cloned": "demos-v0-bc-combined",
        "expert": "v0_expert_clipped",
    }
    for task, (limit, scores) in _HANDS.items():
        env_id = f"AdroitHand{task.capitalize()}-v1"
        for quality, first_name in first_names.items():
            locations = f"hand_dapg/{task}-{first_name}.hdf5", f"hand_dapg_v1/{task}-{quality}-v1.hdf5"
            for version, location in enumerate(locations):
                yield f"{task}-{quality}-v{version}", D4RLDataset(location, scores, limit, env_id)


def _mazes() -> Iterator[tuple[str, D4RLDataset]]:
    for size, (limit, sparse, dense) in _MAZES.items():
        yield f"maze2d-{size}-v1", D4RLDataset(f"maze2d/maze2d-{size}-sparse-v1.hdf5", sparse, limit)
        yield f"maze2d-{size}-dense-v1", D4RLDataset(f"maze2d/maze2d-{size}-dense-v1.hdf5", dense, limit)
    for size, maze in {"umaze": "u-maze", "medium": "big-maze", "large": "hardest-maze"}.items():
        for kind in ("" if size == "umaze" else "-play", "-diverse"):
            stem = f"Ant_maze_{maze}_noisy_multistart_{bool(kind)}_multigoal_{kind == '-diverse'}_sparse"
            for version, location in (("v0", f"ant_maze_new/{stem}"), ("v2", f"ant_maze_v2/{stem}_fixed")):
                limit = 700 if size == "umaze" else 1000
                yield f"antmaze-{size}{kind}-{version}", D4RLDataset(f"{location}.hdf5", (0.0, 1.0), limit)


DATASETS = {
    **dict(_runners()),
    **dict(_hands()),
    **dict(_mazes()),
    **{
        f"kitchen-{kind}-v0": D4RLDataset(f"kitchen/{stem}-v0.hdf5", (0.0, 4.0), 280)
        for kind, stem in _KITCHENS.items()
    },
}
# The files whose robots `env.old_capsule_inertia` restores.
FROM_OLD_MUJOCO = {dataset.file_name for name, dataset in _runners() if name.endswith("-v2")}
