"""The zoo's language tasks."""

import json
import re
from pathlib import Path

import pytest

import dingen
from dingen.config.validate import validate_section


def test_no_held_out_sum_is_trained_on_in_either_order():
    train, test = dingen.DATASET_REGISTRY.build(
        validate_section("dataset", {"type": "addition"}), None
    ).prompts()
    operands = [
        [sorted(map(int, re.findall(r"\d+", own.text))) for own in prompts] for prompts in (train, test)
    ]
    assert (len(test), len({tuple(pair) for pairs in operands for pair in pairs})) == (500, 10_500)
    assert [int(own.answer) for own in test] == list(map(sum, operands[1]))
    assert (min(map(min, operands[0])), max(map(max, operands[0]))) == (100, 499)


@pytest.mark.parametrize("name", ["addition_grpo", "addition_mapo", "gsm8k_mapo"])
def test_each_config_runs_with_a_tiny_model_in_place_of_its_own(name, tiny_model):
    overrides = {"policy.model.name": tiny_model, "evaluator.prompts": 2, "policy.learn.batch_size": 2}
    if name == "gsm8k_mapo":
        Path("data").mkdir()
        for split in ("train", "test"):
            Path(f"data/{split}.jsonl").write_text(
                json.dumps({"question": split, "answer": "1+1=<<1+1=2>>2\n#### 2"})
            )
        overrides |= {"dataset.path": "data", "policy.max_new_tokens": 4}
    else:
        overrides |= {"policy.max_prompt_tokens": 100}
    assert dingen.serial_pipeline(name, overrides=overrides, train_iter=2).scored_on == "held-out prompts"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["addition_grpo", "addition_mapo"])
def test_the_real_model_learns_to_add(name):
    assert dingen.serial_pipeline(name).score >= 0.85
