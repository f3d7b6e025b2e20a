"""A config with several mistakes gets them all in one message, and none that it does not have."""

import pytest

from dingen.config.mistakes import ConfigError
from dingen.config.overrides import overridden
from dingen.config.validate import validate_config, validate_section

SOUND = {"env": {"type": "point_robot"}, "policy": {"type": "diffuser"}}


def keys_of(changes):
    with pytest.raises(ConfigError) as caught:
        validate_config(overridden(SOUND, changes))
    return sorted(mistake.key for mistake in caught.value.mistakes)


@pytest.mark.parametrize(
    "changes",
    [
        {"policy.horizn": 3, "policy.gamma": 0.9, "policy.discount": 2, "policy.candidates": True},
        {"polcy": 1, "seed": -1, "evaluator.zzz": 1, "pipeline.log_freq": 0, "policy.model.widht": 3},
        {"policy.learn.batch_size": 10**9, "policy.learn.learning_rate": -1, "policy.model.layers": 10**6},
        {"env.type": "point_robt", "policy.horizon": 0, "pipeline.devce": "cpu"},
        {"policy.type": "difuser", "env.tst_tasks": [1], "hooks.nothing.type": "nothing"},
        {"policy.model.type": "nothing", "policy.value_model.hidden": 3, "policy.guide": 3},
        {"policy.import_names": ["no_such_module"], "policy.horizon": 0},
        {"policy.replan_every": 9, "evaluator.zzz": 1},
    ],
)
def test_each_bad_key_is_named_once(changes):
    assert keys_of(changes) == sorted(changes)


def test_a_value_that_fits_no_member_of_a_union_is_one_mistake():
    assert keys_of({"pipeline.compile": "maybe", "seed": -1}) == ["pipeline.compile", "seed"]


@pytest.mark.parametrize("slip", ["policy.horizn", "policy.horizon"])
def test_a_default_in_place_of_a_bad_key_breaks_no_rule(slip):
    # The default horizon of 4 is shorter than this.
    assert keys_of({slip: "16 steps", "policy.replan_every": 8}) == [slip]


def test_the_keys_of_a_section_with_an_unknown_type_are_not_judged_by_another():
    assert keys_of({"env.type": "imags", "env.size": 8, "evaluator.samples": 3}) == ["env.type"]
    assert keys_of({"policy.model": {"type": "temporal_unt", "multipliers": [1]}}) == ["policy.model.type"]


def test_the_command_prints_one_message(cli):
    slips = ["polcy.x=1", "policy.gamma=0.9", "policy.learn.batch_size=0", "collector.capacity=5"]
    outcome = cli("-m", "serial_pipeline", "-c", "cheetah_vel_prompt_dt", *(f"-o{slip}" for slip in slips))
    first, *lines = outcome.stderr.splitlines()
    assert (outcome.exit_code, first) == (2, "Error: The config has 4 mistakes:")
    assert lines[0] == "- polcy: unknown key. Did you mean 'policy'?"
    assert lines[3] == "- policy.learn.batch_size: should be greater than or equal to 1, but it is 0."


@pytest.mark.parametrize(
    ("slip", "meant"),
    [
        ("policy.learn.gamma", "policy.discount"),
        ("lr", "policy.learn.learning_rate"),
        ("policy.train_iter", "pipeline.train_iter"),
        ("env.wrong_task", "evaluator.wrong_task"),
    ],
)
def test_a_key_in_the_wrong_section_is_told_its_place(slip, meant):
    with pytest.raises(ConfigError, match=f"^{slip}: unknown key. Did you mean '{meant}'"):
        validate_config(overridden(SOUND, {slip: 1}), [slip])


def test_no_place_is_looked_for_in_a_section_that_is_itself_wrong():
    assert keys_of({"lr": 1, "policy": 3, "env.type": "nothing"}) == ["env.type", "lr", "policy"]


def test_a_long_list_is_cut():
    with pytest.raises(ConfigError, match="more than 30 mistakes") as caught:
        validate_section("policy", {"type": "bc", **{f"key{n}": n for n in range(5000)}})
    assert len(str(caught.value).splitlines()) == 31
