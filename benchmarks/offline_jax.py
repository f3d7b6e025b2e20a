"""IQL and TD3+BC beside a baseline in flax and optax: updates a second, and their share of the matrix peak.

Both sides get the same file, network, batch, settings and cores, and take turns. Ours runs its whole training
loop, compiled as a long run's is. The first run installs JAX in an environment of its own in dingen's cache.
"""

import json
import os
import tempfile
import timeit
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch
from offline_race import config_of, race, write_episodes
from peers import BLOCKS, peer_python
from planned import planned_config
from tabulate import tabulate
from torch.utils.flop_counter import FlopCounterMode

from dingen.cli.messages import errors_as_messages
from dingen.modes.assembly import assemble
from dingen.train.learner import Learner
from dingen.utils.system import onednn
from dingen.utils.system.cores import usable_cores

_PEER = "jax==0.10.2", "flax==0.12.8", "optax==0.2.9", "gymnasium", "h5py"
# The baseline takes ten updates in a call.
_LEAST_UPDATES = 10 * BLOCKS


def matrix_peak(size: int = 2048) -> float:
    """Return the most float32 operations a second that torch's BLAS or oneDNN reaches on a large product."""
    matrix = torch.randn(size, size)
    products = (torch.mm, onednn.product) if torch.backends.mkldnn.is_available() else (torch.mm,)
    ways = [partial(product, matrix, matrix) for product in products]
    return 2 * size**3 / min(min(timeit.repeat(way, number=1, repeat=8)) for way in ways)


def operations(name: str, file: Path) -> float:
    """Return the operations in the matrix products of a mean update. Both sides are credited with ours."""
    config = planned_config(config_of(name, file, {"device": "cpu"}), {})
    assembly = assemble(config, to_train=True)
    source = assembly.feed(fit_statistics=True).source
    learner = Learner(assembly.policy, assembly.policy.stages()[0], 2)
    with FlopCounterMode(display=False) as counter:
        for done in range(2):
            learner.learn(source.batches(done), done)
    return counter.get_total_flops() / 2


@click.command(help=__doc__)
@click.option("--json", "as_json", is_flag=True, help="End with a line of JSON: each method's speed-up.")
@click.option(
    "--method", "names", multiple=True, default=["iql", "td3bc"], type=click.Choice(["iql", "td3bc"])
)
@click.option("--updates", default=2000, type=click.IntRange(_LEAST_UPDATES), help="Updates in a run.")
@click.option("--episodes", default=10, type=click.IntRange(1), help="Episodes that score a run.")
@click.option("--threads", default=usable_cores(), type=click.IntRange(1), help="Cores for each side.")
@click.option("--compile/--no-compile", "compiles", default=True, help="A short run is not compiled.")
@click.option("--peer", type=click.Path(exists=True), help="A Python that has flax and optax.")
def main(as_json: bool, names: Sequence[str], compiles: bool, peer: str | None, **job: Any) -> None:
    """Race each method."""
    python = Path(peer).absolute() if peer else peer_python(*_PEER, with_torch=False)
    if not hasattr(os, "sched_setaffinity"):
        raise click.ClickException("Only on Linux can JAX be held to a number of cores.")
    # XLA starts a thread for each core that it may use.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: job["threads"]])
    job |= {"device": "cpu", "updates": job["updates"] // _LEAST_UPDATES * _LEAST_UPDATES}
    torch.set_num_threads(job["threads"])
    rows, ratios, peak = [], {}, matrix_peak()
    with tempfile.TemporaryDirectory() as folder:
        file, script = write_episodes(None, Path(folder)), Path(__file__).with_name("offline_flax.py")
        for name in names:
            found, work = race(name, file, (python, script), 1, job, compile=compiles), operations(name, file)
            ratios[name] = found.rates[0] / found.rates[1]
            for side, rate, score, seconds in zip(("dingen", "JAX"), *found, strict=True):
                share = f"{rate * work / peak:.0%}"
                rows.append((name, side, round(rate), rate / found.rates[1], share, round(seconds), score))
    header = "method", "side", "updates/s", "speed-up", "of the peak", "seconds to compile", "return"
    click.echo(f"{tabulate(rows, header, floatfmt='.2f')}\nThe matrix peak is {peak / 1e9:.0f} GFLOPS.")
    if as_json:
        click.echo(json.dumps(ratios))


if __name__ == "__main__":
    with errors_as_messages(debug=False):
        main()
