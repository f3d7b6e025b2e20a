"""The zoo's adapters, against the packages themselves."""

import statistics
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import dingen
from tests.dizoo.zoo import family
from tests.support.files import stored_result


@pytest.mark.parametrize(("name", "features", "actions", "limit"), [("lbf", 9, 6, 50), ("rware", 71, 5, 500)])
def test_an_episode_is_the_packages_own_with_a_team_reward_and_a_true_time_limit(
    name, features, actions, limit
):
    tasks = family(name)
    assert (tasks.spec.feature_shape, tasks.spec.action_size, tasks.episode_length) == (
        (features,),
        actions,
        limit,
    )
    ours, theirs = tasks.make_env(), gymnasium.make(tasks.config.id, disable_env_checker=True)
    rng, endings = np.random.default_rng(0), set()
    for seed in range(40 if name == "lbf" else 1):
        np.testing.assert_array_equal(ours.reset(seed=seed)[0]["observations"], theirs.reset(seed=seed)[0])
        is_over, total = False, 0.0
        while not is_over:
            action = rng.integers(actions, size=2)
            (seen, reward, *ending, _), (expected, rewards, is_over, *_) = (
                ours.step(action),
                theirs.step(action),
            )
            np.testing.assert_array_equal(seen["observations"], expected)
            assert (reward, any(ending)) == (sum(rewards), is_over)
            total += reward
        endings.add((round(total, 5), *ending))
    assert endings == {(0, False, True), *[(1, True, False)] * (name == "lbf")}


def test_the_time_limit_reaches_the_package():
    env = family("lbf", episode_length=70).make_env()
    env.reset(seed=0)
    assert [env.step([0, 0])[3] for _ in range(70)].index(True) == 69


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"id": "Foraging-5x5-2p-9f-v3"}, "env.id is 'Foraging-5x5-2p-9f-v3'"),
        ({"id": "CartPole-v1"}, "not of lbforaging"),
        ({"options": {"sigth": 2}}, "env.options do not suit"),
    ],
)
def test_a_wrong_id_or_option_is_named(settings, message):
    with pytest.raises(dingen.UserError, match=message):
        family("lbf", **settings).make_env()


@pytest.mark.slow
def test_sable_forages_on_the_small_grid():
    assert statistics.mean(dingen.serial_pipeline("lbf_5x5_sable", seed).score for seed in range(3)) >= 0.95


@pytest.mark.slow
def test_sable_forages_on_the_large_grid():
    assert dingen.serial_pipeline("lbf_8x8_sable").score >= 0.9


@pytest.mark.slow
def test_sable_makes_five_deliveries_in_the_warehouse(cli):
    assert cli("-m", "sebulba_pipeline", "-c", "rware_tiny_sable", "--run-dir", "run").exit_code == 0
    assert stored_result(Path("run"))["score"] >= 5
