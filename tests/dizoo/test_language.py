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


def test_every_published_gsm8k_solution_is_rewarded_and_no_altered_one(real_data):
    kind = dingen.DATASET_REGISTRY.get("prompts")
    train, test = kind(kind.Config(type="prompts", path=str(real_data / "gsm8k")), None).prompts()
    assert (len(train), len(test)) == (7473, 1319)
    prompts, scoring = [*train, *test], dingen.REWARD_REGISTRY.get("numeric_answer")
    reward = scoring(scoring.Config(type="numeric_answer"))
    reward.check(prompts)

    def rewards(write):
        parts = (prompt.answer.split("#### ") for prompt in prompts)
        texts = [write(working, final, int(final.replace(",", ""))) for working, final in parts]
        return set(reward(dingen.Responses(prompts, texts, [1] * len(texts), 1)))

    assert rewards(lambda working, final, _: f"{working}#### {final}") == {1}
    assert rewards(lambda working, _, number: f"{working}So it is \\boxed{{{number}}}.") == {1}
    for alter in (lambda n: n + 1, lambda n: 10 * n + 1, lambda n: -n or 1, lambda n: f"{n}.5"):
        assert rewards(lambda working, _, number, alter=alter: f"{working}#### {alter(number)}") == {0}


@pytest.mark.slow
def test_gsm8k_runs_on_its_published_files_with_a_small_real_model(real_data):
    overrides = {
        "dataset.path": real_data / "gsm8k",
        "policy.model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
    }
    overrides |= {"policy.max_new_tokens": 48, "policy.learn.batch_size": 1, "evaluator.prompts": 2}
    result = dingen.serial_pipeline("gsm8k_mapo", overrides=overrides, train_iter=1)
    assert (result.status, result.env_step) == ("finished", 16)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["addition_grpo", "addition_mapo"])
def test_the_real_model_learns_to_add(name):
    assert dingen.serial_pipeline(name).score >= 0.85
