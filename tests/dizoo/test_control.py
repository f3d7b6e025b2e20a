"""The single tasks of the zoo, and the offline methods on them."""

import statistics
from pathlib import Path

import numpy as np
import pytest

import dingen
from dingen.tasks.episodes.generate import behaviour_rollouts
from tests.dizoo.zoo import family
from tests.support.files import stored_result


@pytest.mark.parametrize(
    ("name", "medium", "expert"),
    [("pendulum", -1000, -300), ("hopper", 900, 2500), ("halfcheetah", 3000, 7000), ("walker2d", 600, 2800)],
)
def test_the_qualities_are_far_apart(name, medium, expert):
    count = 30 if name == "pendulum" else 4
    random, middling, best = (
        np.mean(
            [
                rollout.episode.rewards.sum()
                for rollout in behaviour_rollouts(family(f"gym_{name}"), quality, [0], count)
            ]
        )
        for quality in ("random", "medium", "expert")
    )
    assert random < medium < middling < expert < best


@pytest.mark.slow
def test_iql_learns_from_random_swings_and_cloning_does_not(real_data):
    overrides = {"dataset.path": real_data / "d3rlpy" / "pendulum_random_v1.1.0.h5"}
    assert dingen.serial_pipeline("pendulum_iql", overrides=overrides).score >= -200
    assert dingen.serial_pipeline("pendulum_bc", overrides=overrides).score == pytest.approx(-1224, abs=150)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["td3bc", "iql"])
def test_the_hopper_ends_above_its_datas_mean(method):
    results = [dingen.serial_pipeline(f"hopper_{method}", seed) for seed in range(3)]
    assert statistics.mean(result.score for result in results) > results[0].table[0]["mean of the data"]


@pytest.mark.slow
def test_the_pendulum_pair_pre_trains_and_then_improves(cli):
    outcome = cli("-m", "serial_pipeline", "-c", "pendulum_dppo", "--run-dir", "run", "--train-iter", 10)
    assert "Pre-training pendulum_diffusion_bc first" in outcome.stderr
    result = stored_result(Path("run"))
    assert -900 < result["initial_score"] < -550 < -350 < result["score"]


@pytest.mark.slow
def test_dppo_passes_its_pre_trained_hopper_by_half():
    results = [dingen.serial_pipeline("hopper_dppo", seed) for seed in range(3)]
    assert sum(own.score for own in results) >= 1.5 * sum(own.initial_score for own in results)


@pytest.mark.slow
def test_dppo_hops_like_an_expert_from_two_episodes(real_data):
    overrides = {"dataset.path": real_data / "cs285" / "expert_data_Hopper-v4.pkl"}
    assert dingen.serial_pipeline("hopper_dppo", overrides=overrides).score >= 3300
