import copy
import json
from pathlib import Path

import pytest
from easydict import EasyDict

import dingen
from dingen.config.load import load_config
from dingen.config.overrides import apply_overrides, parse_overrides
from dingen.config.validate import validate_config

EXPECTED = {
    "exp_name": "café",
    "env": {"type": "toy"},
    "policy": {"type": "prompt_dt", "learn": {"learning_rate": 0.001}},
}
TEXTS = {
    "c.py": (
        "from easydict import EasyDict\n"
        "main_config = EasyDict(exp_name='café', policy=dict(learn=dict(learning_rate=1e-3)))\n"
        "create_config = EasyDict(env=dict(type='toy'), policy=dict(type='prompt_dt'))\n"
    ),
    "c.yaml": "exp_name: café\nenv:\n type: toy\npolicy:\n type: prompt_dt\n learn:\n  learning_rate: 1e-3\n",
    "tabs.yaml": (
        "exp_name:\xa0café\nenv:\n\ttype: toy\npolicy:\n\ttype: prompt_dt\n\tlearn:\n\t\tlearning_rate: .001"
    ),
    "halves.YML": (
        "main_config: {exp_name: café, policy: {learn: {learning_rate: 1E-3}}}\n"
        "create_config: {env: {type: toy}, policy: {type: prompt_dt}}\n"
    ),
    "c.json": json.dumps(EXPECTED, indent=2, ensure_ascii=False),
    "loose.json": (
        '{\n\t\'exp_name\': \'café\', // a comment\n// and: more\n\t"env": {"type": "toy",},\n'
        '\t"policy": {"type": "prompt_dt", "learn": {"learning_rate": 1e-3}},\n}'
    ),
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")]
)
def test_every_way_of_saving_gives_the_same_config(name, encoding, newline):
    Path(name).write_bytes(TEXTS[name].replace("\n", newline).encode(encoding))
    assert load_config(name) == EXPECTED


def test_the_callers_dicts_are_left_alone():
    main, create = EasyDict(policy=dict(use_prompt=False)), EasyDict(policy=dict(type="prompt_dt"))
    before = copy.deepcopy((main, create))
    values = load_config((main, create))
    apply_overrides(values, {"policy.use_prompt": True})
    assert values == {"policy": {"use_prompt": True, "type": "prompt_dt"}}
    assert (main, create) == before


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("-5", -5),
        ("10_000", 10000),
        ("False", False),
        ("None", None),
        ("[2, 7]", [2, 7]),
        ("{a: 1}", {"a": 1}),
        ("'12'", "12"),
        ("no", "no"),
        ("007", "007"),
        ("2026_12_25", "2026_12_25"),
        ("2026-12-25", "2026-12-25"),
        ("C:\\data #1: a=b", "C:\\data #1: a=b"),
    ],
)
def test_override_values(text, value):
    parsed = parse_overrides([f"a.b={text}"])
    assert parsed == {"a.b": value}
    assert type(parsed["a.b"]) is type(value)


def test_a_section_as_an_override_is_merged():
    values = {"policy": {"learn": {"batch_size": 3, "learning_rate": 1.0}}}
    apply_overrides(values, {"policy.learn": {"batch_size": 4}, "hooks.counter": {}})
    assert values == {"policy": {"learn": {"batch_size": 4, "learning_rate": 1.0}}, "hooks": {"counter": {}}}


def test_a_resolved_config_resolves_to_itself(tmp_path):
    values = EXPECTED | {
        "dataset": {"path": "data"},
        "evaluator": None,
        "hooks": {"mishap": {"at": 1e3}, "counter": None},
    }
    resolved = validate_config(values).to_dict()
    assert resolved["dataset"]["path"] == str(tmp_path / "data")
    assert resolved["hooks"]["mishap"]["at"] == 1000
    assert resolved["policy"]["model"]["width"] == 64
    assert validate_config(resolved).to_dict() == resolved


@pytest.mark.parametrize(
    ("policy", "key", "ours"),
    [
        ("iql", "gamma", "discount"),
        ("td3bc", "tau", "target_rate"),
        ("iql", "tau", "expectile' or 'target_rate"),
        ("ppo", "gamma", "advantage.discount"),
        ("ppo", "gae_lambda", "advantage.trace_decay"),
        ("ppo", "advantage.lambda", "trace_decay"),
        ("bc", "lr", "learn.learning_rate"),
        ("bc", "learn.lr", "learning_rate"),
    ],
)
def test_the_usual_name_of_a_key_is_answered_with_ours(policy, key, ours):
    config = {"env": {"type": "point_robot"}, "policy": {"type": policy}}
    with pytest.raises(dingen.UserError, match=f"Did you mean '{ours}'"):
        dingen.serial_pipeline(config, overrides={f"policy.{key}": 0.5})
