"""A function among a call's overrides is not stored, so a resumed run must be given it again."""

import pytest

import dingen
from tests.support.language import language_config


def test_a_run_does_not_go_on_without_one_of_its_rewards(tiny_model):
    config, added = language_config(tiny_model), {"env.rewards.flat": lambda lengths: [0] * len(lengths)}
    dingen.serial_pipeline(config, overrides=added, run_dir="run", train_iter=1)
    with pytest.raises(dingen.UserError, match=r"env.rewards was \['begins_right', 'flat'\]"):
        dingen.serial_pipeline(config, run_dir="run", train_iter=2, resume=True)
    assert (
        dingen.serial_pipeline(config, overrides=added, run_dir="run", resume=True, train_iter=1).score >= 0
    )
