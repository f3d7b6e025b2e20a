"""Set a picture from each of some image runs side by side, as the docs show them.

Each argument is TITLE=FOLDER:PICTURE. PICTURE is a title in the run's report, such as Samples, and with
"initial " before it the one from before training.
"""

import base64
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from matplotlib.figure import Figure
from PIL import Image

from dingen.run.folder import RunFolder

_INCHES_HIGH = 4.2


def picture(place: str) -> dict[str, Any]:
    """Return the picture that FOLDER:PICTURE names."""
    folder, _, title = place.rpartition(":")
    if not (file := RunFolder(Path(folder)).evaluation).is_file():
        raise click.UsageError(f"'{folder}' holds no finished run. Name the folder of one.")
    evaluation = json.loads(file.read_text(encoding="utf-8"))
    found = {picture["title"]: picture for picture in evaluation["pictures"]}
    found |= {f"initial {picture['title']}": picture for picture in evaluation["initial"].get("pictures", [])}
    if title not in found:
        raise click.UsageError(f"{folder} has no picture '{title}'. Choose among {list(found)}.")
    return found[title]


@click.command(help=__doc__)
@click.argument("panels", metavar="TITLE=FOLDER:PICTURE...", nargs=-1, required=True)
@click.option("--out", type=Path, required=True, help="The .png file to write.")
def main(panels: Sequence[str], out: Path) -> None:
    """Draw the panels."""
    titles, places = zip(*(panel.partition("=")[::2] for panel in panels), strict=True)
    pictures = [picture(place) for place in places]
    images = [Image.open(io.BytesIO(base64.b64decode(picture["png"]))) for picture in pictures]
    widths = [image.width / image.height for image in images]
    height = min(_INCHES_HIGH, 9 / sum(widths))
    drawing = Figure(figsize=(height * sum(widths) + len(images) * 0.7, height + 0.4), layout="constrained")
    row = drawing.subplots(1, len(images), squeeze=False, width_ratios=widths)[0]
    for axes, title, picture, image, width in zip(row, titles, pictures, images, widths, strict=True):
        axes.imshow(image, extent=(0, width * len(picture["rows"]), len(picture["rows"]), 0))
        axes.set_title(title, parse_math=False)
        axes.set_xticks([])
        axes.set_yticks(
            [index + 0.5 for index in range(len(picture["rows"]))], picture["rows"], parse_math=False
        )
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    drawing.savefig(out, dpi=100)


if __name__ == "__main__":
    main()
