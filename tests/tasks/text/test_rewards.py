"""Rewards for text, and what happens when one goes wrong."""

import math
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

import dingen
from dingen.config.validate import validate_section
from dingen.prompts import Decoded
from dingen.tasks.text.rewards import final_number


def judge(rewards, responses, answers=None, lengths=None, **settings):
    task = dingen.ENV_REGISTRY.build(
        validate_section("env", {"type": "prompts", "rewards": rewards, **settings})
    )
    prompts = [
        dingen.Prompt(f"question {index}", answer, columns={"level": index}, origin=f"line {index}")
        for index, answer in enumerate(answers or ["1"] * len(responses))
    ]
    task.check_rewards(prompts)
    return task.judge(dingen.Responses(prompts, responses, lengths or [1] * len(responses)))


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("It is 1,000.", 1000),
        ("18.0", 18),
        ("1.2e+03", 1200),
        ("\u221218", -18),
        ("10-3", 3),
        ("costs -$5.50", Fraction(-11, 2)),
        ("1,2345", 2345),
        ("50*3=<<50*3=150>>150\n#### 1,150 in 3 days", 1150),
        (r"\boxed{2} or rather \boxed{\$1{,}200} #### 7", 1200),
        (r"\boxed{\text{about } 12 \text{ apples}} and 4", 12),
        (r"\boxed{\dfrac{-3}{4}}", Fraction(-3, 4)),
        (r"\boxed{1, 2, 3}", None),
        (r"5 \boxed{12", None),
        ("5 ####", None),
        ("1/0", None),
        ("9" * 5000, None),
        ("no idea", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_final_number(text, number):
    assert final_number(text, lenient=True) == number


@given(st.text(r"\boxed{}#-/.,019 frac٣²"))
def test_no_text_makes_the_parser_raise_and_strictness_only_withholds(text):
    assert final_number(text, lenient=False) in (None, final_number(text, lenient=True))


def test_generated_text_is_never_executed():
    code = "__import__('pathlib').Path('ran').touch() or 9 * 2"
    everything = {name: {} for name in ("numeric_answer", "exact_match", "format", "length")}
    assert not judge(everything, [code, rf"\boxed{{{code}}}"], ["18"] * 2).successes.any()
    assert not Path("ran").exists()


def test_rewards_are_summed_by_weight_and_one_decides_success():
    rewards = {"numeric_answer": {"weight": 0.9}, "format": {"weight": 0.1}}
    texts = [r"\boxed{18}", "18", "#### 180", "-18"]
    found = judge(rewards, texts, ["So 9 * 2.\n#### 18"] * 4)
    assert (found.rewards.tolist(), found.successes.tolist()) == (
        [1, 0.9, 0.1, 0],
        [True, True, False, False],
    )
    assert judge(rewards, texts, success="format").successes.tolist() == [True, False, True, False]
    assert judge({"numeric_answer": {"lenient": False}}, ["1", "#### 1"]).rewards.tolist() == [0, 1]


def test_exact_match_and_length():
    texts, answers = [" caf\u0065\u0301  noir\n", "Café noir", "café"], ["café noir"] * 3
    assert judge({"exact_match": None}, texts, answers).rewards.tolist() == [1, 0, 0]
    assert judge({"exact_match": {"ignore_case": True}}, texts, answers).rewards.tolist() == [1, 1, 0]
    found = judge({"length": {"limit": 20, "ramp": 4}}, [""] * 5, lengths=[3, 16, 18, 20, 30])
    assert found.rewards.tolist() == [0, 0, -0.5, -1, -1]


def test_special_tokens_hide_no_answer_and_may_be_part_of_one():
    texts = [Decoded.of("<a>5<|reserved_7|>", "5", "")] * 2
    assert judge({"numeric_answer": None}, texts, ["5", "7"]).rewards.tolist() == [1, 0]
    assert judge({"exact_match": None}, texts, ["5", "<a>5<|reserved_7|>"]).rewards.tolist() == [1, 1]


@pytest.mark.parametrize("name", ["prompts", "images"])
def test_a_split_of_tasks_is_refused_by_name_but_its_stored_defaults_load(name):
    given = {"test_tasks": [0], "train_tasks": [], "validation_tasks": [1], "out_of_range": True}
    stored = {"type": name, **dict.fromkeys(given), "out_of_range": False}
    assert validate_section("env", stored) == validate_section("env", {"type": name})
    for key, value in given.items():
        with pytest.raises(dingen.UserError, match=f"env.{key}: is for a family of tasks"):
            validate_section("env", stored | {key: value})


def test_a_function_gets_what_it_names_and_may_say_what_succeeds():
    def mine(completions, level, prompts, scale=10, **_):
        return dingen.Scores(
            [scale * own + len(text) for own, text in zip(level, completions, strict=True)],
            [p[-1] == "0" for p in prompts],
        )

    found = judge({"mine": {"type": mine, "weight": 2}, "other": lambda lengths: lengths}, ["a", "abc"])
    assert (found.rewards.tolist(), found.successes.tolist()) == ([3, 27], [True, False])


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (
            lambda responses: [1 / len(own) for own in responses],
            r"ZeroDivisionError.*'' to the prompt \"question 1\" \(line 1\)",
        ),
        (lambda responses: [0, math.nan], "gave nan for the response '' to the prompt \"question 1\""),
        (lambda responses: [None, 1], "gave nan for the response 'a' to the prompt \"question 0\""),
        (lambda responses: [1.0], 'returned 1 values for 2 responses, the first to the prompt "question 0"'),
        (lambda responses: 1.0, "returned 1.0 for 2 responses"),
        (lambda responses: ["good", "bad"], r"returned \['good', 'bad'\] for 2 responses"),
        (
            lambda response: [0, 0],
            "takes 'response', which is no column of the prompts. Did you mean 'responses'",
        ),
    ],
)
def test_a_reward_that_goes_wrong_is_named_with_the_prompt(reward, message):
    with pytest.raises(dingen.UserError, match=f"The reward 'mine' .*{message}"):
        judge({"mine": reward}, ["a", ""])


@pytest.mark.parametrize(
    ("rewards", "answer", "message"),
    [
        ({"numeric_answer": {}}, "blue", 'The answer to the prompt "question 0" .* is not one number'),
        ({"numeric_answer": {}}, "12,5", "is '12,5', which is not one number"),
        ({"numeric_answer": {}}, "#### 1 200", "is not one number"),
        ({"exact_match": {}}, None, "needs answers.*dataset.columns.answer"),
        ({"format": {"pattern": "("}}, "1", "is no regular expression"),
        ({"numeric": {}}, "1", "Did you mean 'numeric_answer'"),
        ({}, "1", "env.rewards"),
    ],
)
def test_what_a_reward_cannot_work_with_is_refused_beforehand(rewards, answer, message):
    with pytest.raises(dingen.UserError, match=message):
        judge(rewards, ["1"], [answer])
