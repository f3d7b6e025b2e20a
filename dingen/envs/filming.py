"""Playing scored episodes again in an environment that renders, and keeping the frames as a GIF.

The actions are repeated and no policy is asked, so a clip shows the very episodes that were scored.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dingen.envs.family import EnvFamily
from dingen.envs.rollout import Rollout
from dingen.envs.vector import TaskEnvs
from dingen.errors import UserError
from dingen.utils.figures import figure

_RGB = "rgb_array"
_SIDE = 280
_LINE_HEIGHT = 18
_COLOURS = 64
_PALETTE_FRAMES = 8
_MOST_FRAMES = 200
_USUAL_FPS = 10
# Browsers slow down a GIF whose frames are much shorter, and longer ones would drag.
_FRAME_MILLISECONDS = 40, 200
_PAUSE_MILLISECONDS = 800
_TOLERANCE = 1e-4


def can_render(env: gymnasium.Env) -> bool:
    """Tell whether the environment or one of its wrappers has a `render` of its own."""
    while isinstance(env, gymnasium.Wrapper):
        # gymnasium's own wrappers only check the call, or pass it on.
        if not type(env).render.__module__.startswith("gymnasium."):
            return True
        env = env.env
    return type(env).render is not gymnasium.Env.render


class _RenderingEnv(TaskEnvs):
    """One environment, which draws itself."""

    def __init__(self, family: EnvFamily) -> None:
        super().__init__(family, 1)

    def make_env(self, parameters: Any) -> gymnasium.Env:
        try:
            self.env = self.family.make_env(parameters, render_mode=_RGB)  # type: ignore[call-arg]
        except (TypeError, UserError):
            # It takes no such option, and most environments only look at the mode when they render.
            self.env = self.family.make_env(parameters)
        with suppress(AttributeError):
            self.env.unwrapped.render_mode = _RGB
        if renderer := getattr(self.env.unwrapped, "mujoco_renderer", None):
            _set_up_mujoco(renderer)
        return self.env

    def frame(self) -> Image.Image:
        rendered: Any = self.env.render()
        pixels = np.asarray(rendered)
        is_image = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (3, 4))
        if not (is_image and pixels.size and np.issubdtype(pixels.dtype, np.number)):
            found = f"an array of shape {pixels.shape}" if pixels.ndim else type(rendered).__name__
            raise UserError(f"Its `render` gave {found}. Return an RGB array [height, width, 3].")
        if np.issubdtype(pixels.dtype, np.floating) and pixels.max() <= 1:
            pixels = pixels * 255
        return _resized(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).convert("RGB"))


def _set_up_mujoco(renderer: Any) -> None:
    # Shadows, reflections and multisampling take most of the time where there is no GPU.
    model = renderer.model
    model.vis.quality.shadowsize = model.vis.quality.offsamples = 0
    model.mat_reflectance[:] = 0
    if renderer.camera_id == -1:
        # A robot soon runs out of the free camera's sight.
        with suppress(KeyError):
            renderer.camera_id = model.camera("track").id


def _resized(image: Image.Image) -> Image.Image:
    """Shrink a large image smoothly, and enlarge a small one by a whole factor, so that cells stay sharp."""
    if (factor := _SIDE // max(image.size)) > 1:
        return image.resize((image.width * factor, image.height * factor), Image.Resampling.NEAREST)
    image.thumbnail((_SIDE, _SIDE), Image.Resampling.LANCZOS)
    return image


def film(family: EnvFamily, episodes: Sequence[Rollout]) -> bytes:
    """Return a GIF of one task's episodes in a row. Raises UserError unless they go as they did before."""
    with _RenderingEnv(family) as env:
        frames, durations = zip(*_frames(env, episodes), strict=True)
    return as_gif(frames, durations)


def _frames(env: _RenderingEnv, episodes: Sequence[Rollout]) -> Iterator[tuple[Image.Image, int]]:
    """Yield frames with their milliseconds. Each episode's first and last state are among them."""
    steps = sum(len(played.episode.rewards) for played in episodes)
    for number, played in enumerate(episodes, start=1):
        episode, earned = played.episode, 0.0
        env.begin({0: (episode.task, played.seed)}.get)
        stride, milliseconds = _pace(steps, env.env.metadata.get("render_fps") or _USUAL_FPS)
        title = f"episode {number} of {len(episodes)}   " if len(episodes) > 1 else ""
        for step, action in enumerate(episode.actions):
            _check_same(env.observations[0], episode.observations[step], step)
            if step % stride == 0:
                lines = [f"{title}return {figure(earned)}", *_gauge_line(env.family, played, step)]
                yield _captioned(env.frame(), lines), milliseconds
            reward = env.step(action[None]).rewards[0]
            _check_same(reward, episode.rewards[step], step)
            earned += reward
        lines = [f"{title}return {figure(earned)}", *_gauge_line(env.family, played, len(episode.actions))]
        yield _captioned(env.frame(), lines), _PAUSE_MILLISECONDS


def _gauge_line(family: EnvFamily, played: Rollout, steps: int) -> list[str]:
    """Give the family's gauge after so many steps, since a picture does not show a task such as a speed."""
    if (gauge := family.gauge) is None or played.readings is None:
        return []
    reading = f" {played.readings[steps - 1]:.2f} {gauge.unit}" if steps else ""
    target = f", target {gauge.target(family.tasks[played.episode.task]):.2f}" if gauge.target else ""
    return [gauge.name + reading + target]


def _pace(steps: int, fps: float) -> tuple[int, int]:
    """Return the steps to a frame, and how long it is shown."""
    shortest, longest = _FRAME_MILLISECONDS
    stride = int(np.ceil(max(steps / _MOST_FRAMES, shortest * fps / 1000)))
    return stride, min(round(100 * stride / fps) * 10, longest)


def _check_same(now: np.ndarray, scored: np.ndarray, step: int) -> None:
    if not np.allclose(now, scored, _TOLERANCE, _TOLERANCE, equal_nan=True):
        raise UserError(
            f"With the same seed and actions it went another way at step {step}, so a clip would not show "
            "what the policy did. Call super().reset(seed=seed) in its `reset`, and draw every random number "
            "from self.np_random."
        )


def _captioned(image: Image.Image, lines: Sequence[str]) -> Image.Image:
    sheet = Image.new("RGB", (_SIDE, image.height + _LINE_HEIGHT * len(lines) + 6), "white")
    sheet.paste(image, ((sheet.width - image.width) // 2, 0))
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for number, line in enumerate(lines):
        pen.text((6, image.height + 2 + _LINE_HEIGHT * number), line, "black", font)
    return sheet


def as_gif(frames: Sequence[Image.Image], milliseconds: Sequence[int]) -> bytes:
    """Return a GIF that loops. With one palette and no dithering, what stands still costs nothing."""
    samples = frames[:: max(1, len(frames) // _PALETTE_FRAMES)]
    sheet = Image.fromarray(np.concatenate([frame.resize(frames[0].size) for frame in samples]))
    # An octree keeps the colour of a small thing, such as a goal, which a median cut would lose.
    palette = sheet.quantize(_COLOURS, Image.Quantize.FASTOCTREE)
    first, *others = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    file = io.BytesIO()
    first.save(file, "GIF", save_all=True, append_images=others, duration=list(milliseconds), loop=0)
    return file.getvalue()
