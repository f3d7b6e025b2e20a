"""Where hopper_dppo spends its time, and its update beside one that loops over denoising steps.

The baseline is the same policy under the same learner, with one pass of the network for each fine-tuned
step. Speed depends little on the weights, so the policy is not pre-trained.
"""

import copy
import json
import statistics
from collections.abc import Sequence
from contextlib import closing

import click
import torch
from planned import planned_config
from tabulate import tabulate
from timing import median_seconds

from dingen.config.overrides import parse_overrides
from dingen.data.windows import Batch
from dingen.modes.assembly import assemble
from dingen.policies.online.dppo import DPPO
from dingen.policies.updates import Loss
from dingen.train.learner import Learner

_BY_STEP = ("steps", "before", "after", "log_probs")


class LoopingDPPO(DPPO):
    """The baseline."""

    def actor_loss(self, batch: Batch) -> Loss:
        """Add up the loss of each denoising step in turn."""
        losses = []
        for step in range(batch["steps"].shape[1]):
            losses.append(
                super().actor_loss(batch | {key: batch[key][:, step : step + 1] for key in _BY_STEP})
            )
        kl = torch.stack([loss.metrics["kl"] for loss in losses]).mean()
        return Loss(torch.stack([loss.total for loss in losses]).sum(), losses[0].count, {"kl": kl})


@click.command(help=__doc__)
@click.option("--json", "as_json", is_flag=True, help="End with a line of JSON: the update's speed-up.")
@click.option("--rounds", default=5, help="Timed rounds.")
@click.option("-o", "assignments", multiple=True, metavar="KEY=VALUE", help="Change the config.")
def main(as_json: bool, rounds: int, assignments: Sequence[str]) -> None:
    """Time whole iterations, then both updates on one rollout."""
    overrides = {"policy.critic_warmup_iter": 0, **parse_overrides(assignments)}
    assembly = assemble(planned_config("hopper_dppo", overrides), True)
    policy, seconds = assembly.policy, dict[str, list[float]]()
    assert isinstance(policy, DPPO)
    looping = copy.deepcopy(policy)
    looping.__class__ = LoopingDPPO
    ours, baseline = (
        Learner(variant, variant.stages()[0], 1000, assembly.execution) for variant in (policy, looping)
    )
    with closing(assembly.feed(fit_statistics=False).source) as source:
        for done in range(rounds + 1):
            batches = list(source.batches(done))
            ours.learn(batches, done)
            for name, value in source.take_metrics():
                if name.startswith("seconds/") and done:
                    seconds.setdefault(name.removeprefix("seconds/"), []).append(value)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    rows = [(name, median, 100 * median / sum(medians.values())) for name, median in medians.items()]
    click.echo(tabulate(rows, (f"{torch.get_num_threads()} threads", "seconds", "%"), floatfmt=".2f"))
    looping.load_state_dict(policy.state_dict())
    torch.testing.assert_close(
        *(variant.actor_loss(batches[0]).total for variant in (policy, looping)), rtol=1e-3, atol=1e-3
    )
    batched, looped = median_seconds(
        lambda: ours.learn(batches, 0), lambda: baseline.learn(batches, 0), rounds
    )
    click.echo(
        f"Updates: {batched:.2f} s, and {looped:.2f} s in a loop, "
        f"which is {looped / batched:.2f} times as long"
    )
    if as_json:
        click.echo(json.dumps({"update": looped / batched}))


if __name__ == "__main__":
    main()
