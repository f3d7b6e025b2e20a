"""Time and memory of Sable's update by the number of agents, beside attention of the same size.

The baselines are Sable itself with softmax attention in place of retention: written out, as in the
Multi-Agent Transformer, and through torch's fused kernel. Memory is what autograd keeps for the gradient.
"""

import copy
import json
import math
from collections.abc import Callable
from pathlib import Path

import click
import torch
from matplotlib.figure import Figure
from tabulate import tabulate
from timing import median_seconds
from torch import Tensor

from dingen.config.validate import validate_section
from dingen.data.windows import Batch
from dingen.envs.spec import Spec
from dingen.models.sequence.sable_network import Retain
from dingen.policies.online.sable import Sable
from dingen.train.learner import Learner
from dingen.utils.system.allocator import reuse_freed_memory
from dingen.utils.system.devices import choose_device

_STEPS, _FEATURES, _ACTIONS = 16, 16, 6
_MEASURES = ("milliseconds", "megabytes")


class Attention(Sable):
    """Attention with its scores written out."""

    def chunkwise_form(self, batch: Batch, causal: bool) -> Retain:
        """Attend in place of retaining."""

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            scores = queries / math.sqrt(keys.shape[-1]) @ keys.mT
            if causal:
                scores = scores + torch.full_like(scores[0, 0], -math.inf).triu(1)
            return scores.softmax(-1) @ values

        return attend


class FusedAttention(Sable):
    """Attention that keeps no scores, and computes them again for the gradient."""

    def chunkwise_form(self, batch: Batch, causal: bool) -> Retain:
        """Attend in place of retaining."""
        return lambda _, queries, keys, values: torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, is_causal=causal
        )


def sable_and_batch(agents: int, device: torch.device) -> tuple[Sable, Batch]:
    """Return Sable with two heads, and a minibatch of its decisions on random observations."""
    parts = ("action_mask", (agents, _ACTIONS)), ("observations", (agents, _FEATURES)), ("step_count", ())
    size = agents * (_ACTIONS + _FEATURES) + 1
    spec = Spec((size,), (0.0,), (_ACTIONS - 1.0,), 1, discrete=True, observation_parts=parts, agents=agents)
    config = validate_section("policy", {"type": "sable", "model": {"heads": 2}})
    assert isinstance(config, Sable.Config)
    policy, observations = Sable(config, spec), torch.rand(_STEPS, size) + 0.1
    with torch.no_grad():
        choice = policy.explore(
            observations, torch.zeros(_STEPS, 0), torch.randn(_STEPS, *policy.noise_shape)
        )
    batch = choice.kept | {
        name: torch.randn_like(choice.values) for name in ("values", "advantages", "returns")
    }
    batch["observations"] = observations
    return policy.to(device), {name: rows.to(device) for name, rows in batch.items()}


def kept_megabytes(policy: Sable, batch: Batch) -> float:
    """Return the size of the distinct storages that the loss's graph holds."""
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        policy.loss(batch)
    return sum(sizes.values()) / 1e6


def measure(agents: int, rounds: int) -> dict[str, tuple[float, float]]:
    """Return each method's milliseconds and megabytes."""
    sable, batch = sable_and_batch(agents, choose_device("auto", "device"))

    def updater(policy: Sable) -> Callable[[], object]:
        learner = Learner(policy, policy.stages()[0], 1000)
        return lambda: learner.step(batch, 0)

    found = {}
    for name, kind in (("attention", Attention), ("fused attention", FusedAttention)):
        baseline = copy.deepcopy(sable)
        baseline.__class__ = kind
        ours, theirs = median_seconds(updater(sable), updater(baseline), rounds)
        found[name] = 1000 * theirs, kept_megabytes(baseline, batch)
    return {"Sable": (1000 * ours, kept_megabytes(sable, batch)), **found}


def plot(results: dict[int, dict[str, tuple[float, float]]], path: Path) -> None:
    """Draw both measures side by side."""
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for index, axes in enumerate(figure.subplots(1, 2)):
        for name in results[max(results)]:
            axes.plot(
                list(results),
                [figures_by_name[name][index] for figures_by_name in results.values()],
                ".-",
                label=name,
            )
        axes.set(xlabel="agents", ylabel=f"{_MEASURES[index]} for an update", xlim=0, ylim=0)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


@click.command(help=__doc__)
@click.option(
    "--json", "as_json", is_flag=True, help="End with a line of JSON: the ratios for the largest team."
)
@click.option("--rounds", default=5, help="Timed rounds.")
@click.option("--most-agents", default=1024, type=click.IntRange(32), help="Teams double from 32 up to this.")
@click.option("--plot", "path", type=Path, help="A .png file to draw the results in.")
def main(as_json: bool, rounds: int, most_agents: int, path: Path | None) -> None:
    """Measure every size."""
    reuse_freed_memory()
    results = {2**power: measure(2**power, rounds) for power in range(5, most_agents.bit_length())}
    largest = results[max(results)]
    headers = ["agents", *(f"{name}\n{unit}" for unit in _MEASURES for name in largest)]
    rows = [
        [agents, *(pair[index] for index in (0, 1) for pair in figures_by_name.values())]
        for agents, figures_by_name in results.items()
    ]
    click.echo(tabulate(rows, headers, floatfmt=".0f"))
    if path:
        plot(results, path)
    if as_json:
        ratios = (theirs / ours for theirs, ours in zip(largest["attention"], largest["Sable"], strict=True))
        click.echo(json.dumps(dict(zip(("update", "memory"), ratios, strict=True))))


if __name__ == "__main__":
    main()
