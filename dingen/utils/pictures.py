"""Tensors as Pillow images, alone or in a grid."""

import io
from collections.abc import Sequence

from PIL import Image
from torch import Tensor

_LEAST_CELL = 56
_GAP = 2
_BACKGROUND = (216, 222, 228)


def as_image(image: Tensor) -> Image.Image:
    """Convert [1 or 3, H, W] with values in [0, 1]."""
    pixels = (image.detach().float().clamp(0, 1) * 255).round().byte().permute(1, 2, 0).cpu().numpy()
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def grid_png(rows: Sequence[Sequence[Image.Image]]) -> bytes:
    """Lay images of one size out in rows. Small ones are enlarged by a whole factor."""
    scale = -(-_LEAST_CELL // max(rows[0][0].size))
    width, height = (scale * side for side in rows[0][0].size)
    size = max(map(len, rows)) * (width + _GAP) + _GAP, len(rows) * (height + _GAP) + _GAP
    sheet, file = Image.new("RGB", size, _BACKGROUND), io.BytesIO()
    for down, row in enumerate(rows):
        for across, image in enumerate(row):
            corner = _GAP + across * (width + _GAP), _GAP + down * (height + _GAP)
            sheet.paste(image.resize((width, height), Image.Resampling.NEAREST), corner)
    sheet.save(file, "PNG")
    return file.getvalue()
