"""GRPO beside TRL's GRPOTrainer: samples a second, and peak memory.

Both sides get the same model, prompts, group size, lengths, settings, precision and threads, and run their
own whole training loop. They take turns. The first run installs TRL in an environment of its own in
dingen's cache.
"""

import json
import resource
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import click
import torch
from peers import BLOCKS, TakeTurns, ask, block_of, peer_python
from planned import planned_config
from tabulate import tabulate

import dingen
from dingen.cli.messages import errors_as_messages
from dingen.config.overrides import parse_overrides

_PEER = "trl==1.20.0"
_ON_GSM8K = {
    "policy.model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "policy.max_new_tokens": 128,
    "policy.learn.batch_size": 2,
    "collector.batches": 1,
    # So small a model solves few problems. Skipping those groups would skip most of the work.
    "collector.drop_groups_without_signal": False,
}


@dingen.HOOK_REGISTRY.register("start_peer")
class StartPeer(dingen.Hook):
    """Starts TRL on the very prompts that this run will draw."""

    command: list[str]

    def on_start(self, training: dingen.Training) -> None:
        """Write the job, and wait until the peer is ready."""
        source: Any = training.source
        model: Any = training.policy.model
        policy = training.config.policy
        prompts = [prompt for done in range(training.total_iter) for prompt in source.prompts_of(done)]
        job = {
            "policy": policy.model_dump(mode="json"),
            "prompts": model.tokenizer.batch_decode(model.encode(prompts)),
            "answers": [prompt.answer for prompt in prompts],
            "group_size": source.config.group_size,
            "updates": training.total_iter,
            "block": block_of(training),
            "threads": torch.get_num_threads(),
            "bf16": training.policy.uses_bf16,
            "on_cpu": training.policy.device.type == "cpu",
        }
        (file := training.folder.path / "job.json").write_text(json.dumps(job))
        TakeTurns.peer = subprocess.Popen(
            [*self.command, str(file)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=file.parent,
        )
        ask(TakeTurns.peer)


@click.command(help=__doc__)
@click.option("--json", "as_json", is_flag=True, help="End with a line of JSON: the speed-up.")
@click.option("--updates", default=10, type=click.IntRange(2), help="Updates on each side.")
@click.option("--threads", default=torch.get_num_threads(), type=click.IntRange(1))
@click.option("--checkpointing", is_flag=True, help="Let TRL save memory by computing activations twice.")
@click.option("-o", "assignments", multiple=True, metavar="KEY=VALUE", help="Change the config.")
@click.option("--gsm8k", type=click.Path(exists=True), help="Race on its problems, with 128 new tokens.")
@click.option("--peer", type=click.Path(exists=True), help="A Python that has TRL.")
def main(
    as_json: bool,
    updates: int,
    threads: int,
    checkpointing: bool,
    assignments: list[str],
    gsm8k: str | None,
    peer: str | None,
) -> None:
    """Race on addition_grpo, or on gsm8k_mapo with a small model."""
    python = Path(peer).absolute() if peer else peer_python(_PEER, f"transformers=={version('transformers')}")
    StartPeer.command = [
        str(python),
        str(Path(__file__).absolute().with_name("grpo_trl.py")),
        str(int(checkpointing)),
    ]
    turns = min(updates, BLOCKS)
    overrides = {
        "pipeline": {
            "threads": threads,
            "precision": "fp32",
            "save_freq": 0,
            "train_iter": updates // turns * turns,
        },
        "evaluator": {"prompts": 1, "samples": 0},
        "hooks": {"start_peer": {}, "take_turns": {}},
    }
    overrides |= (_ON_GSM8K | {"dataset.path": gsm8k} if gsm8k else {}) | parse_overrides(assignments)
    config = planned_config("gsm8k_mapo" if gsm8k else "addition_grpo", overrides)
    with tempfile.TemporaryDirectory() as folder:
        result = dingen.serial_pipeline(config.to_dict(), run_dir=folder)
        with TakeTurns.peer as process:
            peaks = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, ask(process)
    # The total time and no median, since ours varies with the groups that carry a signal.
    samples = result.env_step * (turns - 1) / turns
    speeds = [samples / sum(side) for side in zip(*TakeTurns.seconds, strict=True)]
    unit = 1e9 if sys.platform == "darwin" else 1e9 / 1024
    rows = zip(("dingen", "TRL"), speeds, (peak / unit for peak in peaks), strict=True)
    click.echo(tabulate(rows, ("", "samples/s", "peak resident GB"), floatfmt=".2f"))
    if as_json:
        click.echo(json.dumps({"samples": speeds[0] / speeds[1]}))


if __name__ == "__main__":
    with errors_as_messages(debug=False):
        main()
