"""The point robot's plane as a picture. It needs no OpenGL."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

_SIDE = 280
# Pillow draws no smooth edges, so the picture is drawn larger and then reduced.
_OVERSAMPLING = 3
_HALF_WIDTH = 1.3
_GRID, _GOAL, _ROBOT, _EARLIER = "#d8dee4", "#2da44e", "#0969da", "#a8c7f0"


def draw_plane(goal: np.ndarray, position: np.ndarray, paths: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    """Return an RGB array. The last of `paths` is the present episode's."""
    side = _SIDE * _OVERSAMPLING
    scale = side / 2 / max(_HALF_WIDTH, 1.1 * float(np.abs(goal).max()))
    image = Image.new("RGB", (side, side), "white")
    pen = ImageDraw.Draw(image)

    def at(point: Sequence[float] | np.ndarray) -> tuple[float, float]:
        return side / 2 + scale * float(point[0]), side / 2 - scale * float(point[1])

    for tick in np.linspace(-1, 1, 5):
        pen.line([at((tick, -1)), at((tick, 1))], _GRID, _OVERSAMPLING)
        pen.line([at((-1, tick)), at((1, tick))], _GRID, _OVERSAMPLING)
    for number, path in enumerate(paths, start=1):
        if len(path) > 1:
            colour = _ROBOT if number == len(paths) else _EARLIER
            pen.line([at(point) for point in path], colour, 2 * _OVERSAMPLING, joint="curve")
    pen.circle(at(goal), 11 * _OVERSAMPLING, outline=_GOAL, width=3 * _OVERSAMPLING)
    pen.circle(at(position), 6 * _OVERSAMPLING, _ROBOT)
    return np.asarray(image.reduce(_OVERSAMPLING))
