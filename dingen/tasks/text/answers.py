"""The `answers` evaluator: accuracy on held-out prompts."""

import math

import numpy as np
from pydantic import Field

from dingen.policies.generative.group_policy import GroupPolicy
from dingen.registry import EVALUATOR_REGISTRY
from dingen.run.evaluation import Chart, Evaluation, Series
from dingen.tasks.evaluator import Evaluator
from dingen.tasks.prompted.task import PromptTask
from dingen.utils.seeds import derive_seed


def pass_at(k: int, samples: int, right: int) -> float:
    """Return the chance that k of these samples, drawn without replacement, hold a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


@EVALUATOR_REGISTRY.register("answers")
class AnswersEvaluator(Evaluator):
    """The share of prompts that the likeliest response gets right, with sampled accuracy and pass@k."""

    class Config(Evaluator.Config):
        """Settings of `answers`."""

        prompts: int | None = Field(None, ge=1)
        """Score only this many of the prompts. By default, all."""
        samples: int = Field(4, ge=0)
        """Sampled responses to each prompt, besides the greedy one. It is the largest k of pass@k."""
        batch_size: int = Field(32, ge=1)
        """Prompts that are answered together."""
        shown: int = Field(10, ge=0)
        """Prompts whose answers before and after training the report shows."""

    config: Config
    family: PromptTask
    medium = "text"

    def evaluate(self, policy: GroupPolicy, seed: int) -> Evaluation:
        """Answer every prompt, or each rank's share of them."""
        prompts, samples = self.family.scored_prompts[: self.config.prompts], self.config.samples
        starts = range(0, len(prompts), self.config.batch_size)

        def answer(start: int) -> list[tuple[str, float, bool, int]]:
            asked = prompts[start : start + self.config.batch_size]
            seeds = [derive_seed(seed, start + index) for index in range(len(asked))]
            batch = policy.generate(asked, seeds, 1 + samples, greedy=1).responses
            return list(zip(batch.responses, *self.family.judge(batch)[:2], batch.lengths, strict=True))

        found = [row for rows in self.world.map(answer, starts) for row in rows]
        texts, rewards, right, lengths = (
            np.array(column, dtype=object).reshape(len(prompts), -1) for column in zip(*found, strict=True)
        )
        evaluation = Evaluation(right[:, 0].astype(float).mean())
        row: dict[str, float | int | str | None] = {
            "prompts": len(prompts),
            "greedy accuracy": evaluation.score,
        }
        if samples:
            counts, ks = right[:, 1:].astype(int).sum(1).tolist(), range(1, samples + 1)
            passes = [float(np.mean([pass_at(k, samples, count) for count in counts])) for k in ks]
            row |= {"sampled accuracy": passes[0], f"pass@{samples}": passes[-1]}
            curve = Series("", list(map(float, ks)), passes)
            evaluation.charts = [Chart("A right answer among k samples", "k", "pass@k", [curve])]
        evaluation.table = [
            row | {"reward": float(rewards[:, 0].mean()), "tokens": float(lengths[:, 0].mean())}
        ]
        evaluation.examples = [
            {
                "prompt": prompt.text,
                "expected": prompt.answer or "",
                "answer": prompt.prefill + texts[index, 0],
            }
            for index, prompt in enumerate(prompts[: self.config.shown])
        ]
        return evaluation
