"""Sizes that no machine could serve are refused at once, by name."""

import errno
from pathlib import Path

import pytest

import dingen
from dingen.errors import cause_of
from tests.support.files import write_prompt_files

ALIASES = "a0: &a0 [1, 1]\n" + "".join(
    f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}, *a{n - 1}]\n" for n in range(1, 25)
)
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [{f'*a{n - 1},' * 9}]}}\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("config", "setting"),
    [
        ("point_robot_prompt_dt", "policy.learn.batch_size=1e9"),
        ("point_robot_prompt_dt", "dataset.episodes_per_task=1e9"),
        ("point_robot_prompt_dt", "evaluator.episodes_per_task=1e9"),
        ("point_robot_prompt_dt", "policy.model.width=1e6"),
        ("point_robot_prompt_dt", "policy.model.layers=1e6"),
        ("point_robot_prompt_dt", "policy.context_length=1e6"),
        ("pendulum_bc", "policy.model.hidden_sizes=[8,1e6]"),
        ("hopper_ppo", "collector.rollout_length=1e9"),
        ("hopper_ppo", "collector.env_num=1e6"),
    ],
)
def test_a_size_past_its_limit(config, setting, cli):
    result = cli("-m", "serial_pipeline", "-c", config, "-o", setting)
    assert result.exit_code == 2
    assert result.stderr.startswith(f"Error: {setting.partition('=')[0]}: is 1,000,")
    assert "and the limit is" in result.stderr


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("deep.json", '{"a":' * 5000 + "1" + "}" * 5000, "nested more than 32 deep"),
        ("deep.yaml", "a: " + "[" * 5000 + "]" * 5000, "nested more than 32 deep"),
        ("less.json", '{"a":' * 500 + "1" + "}" * 500, "nested more than 32 deep"),
        ("loop.yaml", "a: &a [*a]", "or holds itself"),
        ("loop.py", "main_config = {}; main_config['env'] = main_config", "or holds itself"),
        ("aliases.yaml", ALIASES, "more than 200,000 values"),
        ("merges.yaml", MERGES, "more than 200,000 values"),
    ],
    ids=lambda value: value[:12],
)
def test_a_config_that_is_too_deep_or_too_large(name, text, words, cli):
    Path(name).write_text(text)
    result = cli("-m", "serial_pipeline", "-c", name)
    assert (result.exit_code, words in result.stderr) == (2, True)


def test_too_many_processes(cli, toy_file):
    result = cli("-m", "distributed_pipeline", "-c", toy_file, "--nproc", 500)
    assert (result.exit_code, "--nproc is 500, and the limit" in result.stderr) == (2, True)


def test_sizes_that_are_too_large_only_together(train, monkeypatch):
    with pytest.raises(dingen.UserError, match="40,000 environments would run at once"):
        train("many", {"evaluator.episodes_per_task": 20_000})
    monkeypatch.setattr("dingen.train.sizes.machine_memory", lambda: 10**7)
    with pytest.raises(dingen.UserError, match=r"weights would take more than 5\.0 MB"):
        train("wide", {"policy.model.width": 4096, "policy.model.layers": 1000})
    monkeypatch.setattr(
        "dingen.policies.offline.dt.DecisionTransformer.loss",
        lambda _, batch: batch["rewards"].new_empty(2**50),
    )
    with pytest.raises(dingen.UserError, match="The memory ran out at a request for"):
        train("long")


def test_an_error_with_no_code_still_has_a_cause():
    assert cause_of(OSError("8 requested and 0 written")) == "8 requested and 0 written"
    assert cause_of(OSError(errno.ENOSPC, "No space left on device")) == "No space left on device"


def test_a_quality_that_logs_lack_names_the_setting():
    config = {"env": {"type": "logs"}, "dataset": {"path": str(write_prompt_files(Path("logs")))}}
    with pytest.raises(dingen.UserError, match=r"evaluator.context is medium.*leave evaluator.context out"):
        dingen.serial_pipeline(config | {"policy": {"type": "bc"}, "evaluator": {"context": "medium"}})
