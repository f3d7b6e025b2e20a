"""BC, TD3+BC, IQL and Decision Transformer beside d3rlpy: updates a second, and the return that they reach.

Both sides get the same file, network, batch, settings and threads, and run their own whole training
loop. They take turns, a block of updates each. d3rlpy pins another gymnasium, so the first run
installs it in an environment of its own in dingen's cache.
"""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import torch
from offline_race import POLICIES, race, write_episodes
from peers import BLOCKS, peer_python
from tabulate import tabulate

from dingen.cli.messages import errors_as_messages

_PEER = "d3rlpy==2.8.1"


@click.command(help=__doc__)
@click.option("--json", "as_json", is_flag=True, help="End with a line of JSON: each method's speed-up.")
@click.option("--file", "path", help="Pendulum-v1 episodes. By default, the zoo's medium data.")
@click.option("--method", "names", multiple=True, default=list(POLICIES), type=click.Choice(list(POLICIES)))
@click.option("--updates", default=500, type=click.IntRange(BLOCKS), help="Updates in a run.")
@click.option("--seeds", default=1, type=click.IntRange(1), help="Runs of each method.")
@click.option("--episodes", default=30, type=click.IntRange(1), help="Episodes that score a run.")
@click.option("--threads", default=torch.get_num_threads(), type=click.IntRange(1))
@click.option("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
@click.option("--peer", type=click.Path(exists=True), help="A Python that has d3rlpy.")
def main(
    as_json: bool, path: str | None, names: Sequence[str], seeds: int, peer: str | None, **job: Any
) -> None:
    """Race each method."""
    python, rows, ratios = Path(peer).absolute() if peer else peer_python(_PEER), [], {}
    with tempfile.TemporaryDirectory() as folder:
        file, script = write_episodes(path, Path(folder)), Path(__file__).with_name("offline_d3rlpy.py")
        for name in names:
            found = race(name, file, (python, script), seeds, job)
            ratios[name] = found.rates[0] / found.rates[1]
            rows.append((name, *found.rates, ratios[name], *found.returns))
    updates = job["updates"] // BLOCKS * BLOCKS
    header = "method", "updates/s", "d3rlpy's", "speed-up", f"return after {updates}", "d3rlpy's"
    click.echo(tabulate(rows, header, floatfmt=".1f"))
    if as_json:
        click.echo(json.dumps(ratios))


if __name__ == "__main__":
    with errors_as_messages(debug=False):
        main()
