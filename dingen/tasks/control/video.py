"""`evaluator.video`. Clips are drawn in a child process, since MuJoCo may abort one that has no OpenGL."""

import ctypes.util
import os
import sys
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from multiprocessing.connection import Connection

from dingen.cluster.child import Child
from dingen.envs.family import EnvFamily, simulator_of
from dingen.envs.filming import can_render, film
from dingen.envs.rollout import Rollout
from dingen.errors import TrainingError, UserError
from dingen.policies.base import Policy
from dingen.tasks.control.simulators import Simulators
from dingen.tasks.evaluator import Evaluator

_SECONDS_FOR_A_CLIP = 600.0
_OPENGL_PACKAGES = {"mujoco", "OpenGL", "glfw", "pyglet"}
_NO_WINDOW = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"}
_INSTALL_OPENGL = (
    "Rendering needs OpenGL. On Debian or Ubuntu, run: apt-get install libosmesa6 (or libegl1 and a driver, "
    "with a GPU)."
)


class FilmedEvaluator(Evaluator):
    """An evaluator that plays episodes, and can show them."""

    class Config(Evaluator.Config):
        """Settings of every evaluator that plays."""

        video: bool = False
        """Put a clip of the final policy's first episode or trial on each scored task in the run's video/
        and in its report. It changes no score."""

    config: Config
    shown_episodes: Mapping[int, Sequence[Rollout]] = {}
    """What each task's clip shows. `evaluate` sets it."""

    @property
    def makes_clips(self) -> bool:
        """Whether the config asks for video."""
        return self.config.video

    @cached_property
    def _simulators(self) -> Simulators:
        return Simulators(self.family)

    def check(self, policy: Policy) -> None:
        """Refuse a task with no simulator, and video of an environment that has no way to draw itself."""
        name = self.config.type
        family = simulator_of(self.family, f"'{name}' cannot score it. Set evaluator.type=action_error.")
        if self.config.video:
            with family.make_env(family.parameters_of(self.tasks[0])) as env:
                if not can_render(env):
                    raise UserError(
                        f"evaluator.video is set, but {type(env.unwrapped).__name__} has no `render` method. "
                        "Write one that returns an RGB array [height, width, 3], or leave the setting out."
                    )

    def clips(self) -> Iterator[tuple[int, bytes]]:
        """Draw the last evaluation. Each way to reach OpenGL is tried in turn, until one works."""
        waiting, failures = dict(self.shown_episodes), []
        if not waiting:
            raise UserError(f"The evaluator '{self.config.type}' kept no episodes. Use a built-in one.")
        for backend in _backends():
            for outcome in _filmed_apart(self.family, list(waiting.values()), backend):
                if isinstance(outcome, _Failure):
                    failures.append(outcome)
                    break
                del waiting[task := next(iter(waiting))]
                yield task, outcome
            if not waiting:
                return
            if not failures[-1].is_of_opengl:
                raise UserError(f"The env '{self.family.config.type}' cannot be filmed. {failures[-1].cause}")
        chosen = f" MUJOCO_GL is {os.environ['MUJOCO_GL']}: unset it." if os.environ.get("MUJOCO_GL") else ""
        raise UserError(f"{failures[0].cause} {_INSTALL_OPENGL}{chosen}")


@dataclass(frozen=True)
class _Failure:
    cause: str
    is_of_opengl: bool


def _backends() -> list[str | None]:
    """Return the values of MUJOCO_GL to try. None leaves it as it is."""
    if os.environ.get("MUJOCO_GL") or sys.platform != "linux":
        return [None]
    libraries = {"egl": "EGL", "osmesa": "OSMesa"}
    headless = [backend for backend, library in libraries.items() if ctypes.util.find_library(library)]
    has_display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    # The search misses conda's libraries, so OSMesa is tried in any case.
    return list(dict.fromkeys([None, *headless, "osmesa"] if has_display else [*headless, None, "osmesa"]))


def _filmed_apart(
    family: EnvFamily, takes: list[Sequence[Rollout]], backend: str | None
) -> Iterator[bytes | _Failure]:
    """Yield a GIF for each take, up to a failure."""
    if os.name != "posix":
        yield from _filmed(family, takes)
        return
    variables = _NO_WINDOW | ({"MUJOCO_GL": backend, "PYOPENGL_PLATFORM": backend} if backend else {})
    # pyglet, which the grid worlds draw with, needs a display unless it is told to use EGL.
    variables |= {"PYGLET_HEADLESS": "True"} if backend == "egl" else {}
    child = Child("The renderer", _serve, family, takes, variables=variables, is_quiet=True)
    try:
        child.begin()
        for _ in takes:
            yield child.receive(_SECONDS_FOR_A_CLIP, "the speed of the env's `render`")
    except TrainingError as error:
        yield _Failure(str(error), is_of_opengl=True)
    finally:
        child.close(time.monotonic())


def _serve(connection: Connection, family: EnvFamily, takes: list[Sequence[Rollout]]) -> None:
    for outcome in _filmed(family, takes):
        connection.send(outcome)


def _filmed(family: EnvFamily, takes: list[Sequence[Rollout]]) -> Iterator[bytes | _Failure]:
    try:
        for episodes in takes:
            yield film(family, episodes)
    except UserError as error:
        yield _Failure(str(error), is_of_opengl=False)
    except Exception as error:
        calls = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
        is_of_opengl = any(_OPENGL_PACKAGES & set(module.split(".")) for module in calls)
        last = traceback.extract_tb(error.__traceback__)[-1]
        place = "" if is_of_opengl else f" ({last.filename}, line {last.lineno})"
        message = " ".join(str(error).split()).rstrip(".")
        yield _Failure(f"{type(error).__name__}: {message}{place}.", is_of_opengl)
