"""TRL's side of grpo.py. It waits for a line of input before each turn, and answers with a number."""

import json
import re
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer


def right_number(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """Return 1 where the last number is the answer."""
    return [
        float(re.findall(r"\d+", text)[-1:] == [expected])
        for text, expected in zip(completions, answer, strict=True)
    ]


class Turns(transformers.TrainerCallback):
    """Stops the clock, and waits, after each block of updates."""

    def __init__(self, block: int) -> None:
        self._block, self._started = block, 0.0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """Say that all is loaded."""
        input()
        self._hand_over(0.0)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Give the block's time."""
        if state.global_step % self._block == 0:
            self._hand_over(time.perf_counter() - self._started)

    def _hand_over(self, seconds: float) -> None:
        print(f"\nanswer {seconds}", flush=True)
        input()
        self._started = time.perf_counter()


def main(checkpointing: bool, job: dict[str, Any]) -> None:
    """Train as the job says, and end with the peak memory."""
    torch.set_num_threads(job["threads"])
    policy, learn = job["policy"], job["policy"]["learn"]
    model = transformers.AutoModelForCausalLM.from_pretrained(policy["model"]["name"], dtype=torch.float32)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.requires_grad_(policy["model"]["train_embeddings"])
    settings = GRPOConfig(
        output_dir="trl",
        per_device_train_batch_size=learn["batch_size"] * job["group_size"],
        num_generations=job["group_size"],
        max_completion_length=policy["max_new_tokens"],
        learning_rate=learn["learning_rate"],
        warmup_steps=learn["warmup_iter"],
        max_steps=job["updates"],
        shuffle_dataset=False,
        use_cpu=job["on_cpu"],
        bf16=job["bf16"],
        gradient_checkpointing=checkpointing,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    GRPOTrainer(
        model,
        right_number,
        settings,
        Dataset.from_dict({"prompt": job["prompts"], "answer": job["answers"]}),
        processing_class=transformers.AutoTokenizer.from_pretrained(
            policy["model"]["name"], padding_side="left"
        ),
        callbacks=[Turns(job["block"])],
    ).train()
    print(f"\nanswer {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1] == "1", json.loads(Path(sys.argv[2]).read_text()))
