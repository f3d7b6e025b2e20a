"""`dingen sample`."""

import re
from collections.abc import Sequence
from itertools import count as numbers
from pathlib import Path

import click

from dingen.errors import UserError, writing
from dingen.policies.generative.image_policy import ImagePolicy
from dingen.prompts import Prompt
from dingen.run.restore import load_policy
from dingen.utils.files import new_file
from dingen.utils.pictures import grid_png

_LONGEST_STEM = 50
_MOST_IN_GRID = 20


def write_samples(
    run_dir: str,
    prompts: Sequence[str],
    out: str,
    count: int,
    seed: int,
    guidance: float | None,
    steps: int | None,
    device: str,
    config: str | None,
) -> None:
    """Write each prompt's images and a grid of them, under names that are not yet taken."""
    policy, folder = load_policy(run_dir, config, device), Path(out).expanduser()
    if not isinstance(policy, ImagePolicy):
        raise UserError(
            f"{run_dir} holds a '{policy.config.type}' policy, which draws no images. Name a run of "
            "image_generator or flow_grpo."
        )
    prompts = list(dict.fromkeys(prompts or policy.spec.classes or [""]))
    policy.check([Prompt(text) for text in prompts])
    rows = []
    with writing(f"to {folder}", "Choose another --out."):
        for text in prompts:
            images = policy.sample(text, count, seed=seed, guidance_weight=guidance, sampling_steps=steps)
            folder.mkdir(parents=True, exist_ok=True)
            stem = re.sub(r"\W+", "_", text).strip("_")[:_LONGEST_STEM] or "sample"
            paths = (folder / f"{stem}-{number:03d}.png" for number in numbers())
            for image in images:
                with new_file(next(path for path in paths if not path.exists())) as partial:
                    image.save(partial, "PNG")
            rows.append(images[:_MOST_IN_GRID])
        grids = (folder / f"grid{number or ''}.png" for number in numbers())
        with new_file(grid := next(path for path in grids if not path.exists())) as partial:
            partial.write_bytes(grid_png(rows[:_MOST_IN_GRID]))
    click.echo(f"Wrote {count * len(prompts)} images to {folder}, and {grid.name} with a row for each prompt")
