import statistics

import numpy as np
import pytest

import dingen
from dingen.data.generate import Order, behaviour_data
from tests.dizoo.test_cheetah import family
from tests.support.files import metrics

ZOO = [name for name in dingen.CONFIG_REGISTRY.names() if dingen.CONFIG_REGISTRY.package_of(name) == "dizoo"]
LITTLE_DATA = {
    "dataset.episodes_per_task": 1,
    "dataset.prompt_episodes_per_task": 0,
    "evaluator.episodes_per_task": 1,
}


@pytest.mark.parametrize("name", ZOO)
def test_every_zoo_config_runs(name):
    # Planning with the paper's U-Net at every step would take a minute.
    rarely = {"policy.replan_every": 16} if name.endswith("metadiffuser_paper") else {}
    result = dingen.serial_pipeline(name, overrides=LITTLE_DATA | rarely, train_iter=2)
    assert result.status == "finished"
    assert np.isfinite(metrics(result.run_dir)[-1]["loss"])
    assert result.scored_on == (
        "seen tasks" if "_dir_" in name or name.endswith("_sac") else "held-out tasks"
    )


def test_the_published_files_train_as_they_are(real_data):
    overrides = {"dataset.path": real_data / "prompt-dt" / "cheetah_vel", "evaluator.episodes_per_task": 1}
    result = dingen.serial_pipeline("cheetah_vel_prompt_dt", overrides=overrides, train_iter=20)
    assert list(result.per_task) == [2, 7, 15, 23, 26]
    assert statistics.mean(row["demonstrations"] for row in result.table) == pytest.approx(-19.2, abs=0.05)


def test_swapping_prompts_reverses_the_cheetah():
    overrides = {"evaluator.episodes_per_task": 1}
    policy = dingen.load_policy(
        dingen.serial_pipeline("cheetah_dir_prompt_dt", overrides=overrides, train_iter=700).run_dir
    )
    tasks = family("cheetah_dir")
    data, env = behaviour_data(tasks, "expert", Order(1, 0, 0)), tasks.make_env(1.0)
    for shown, sign in ((0, 1), (1, -1)):
        policy.reset(data.demonstrations(shown))
        observation, reward = env.reset(seed=0)[0], 0.0
        for _ in range(100):
            observation, reward, *_, info = env.step(policy.act(observation, sign * reward))
        assert sign * info["x_position"] > 3


def mean_score(name, overrides=None, seeds=(0, 1, 2)):
    return statistics.mean(dingen.serial_pipeline(name, seed, overrides=overrides).score for seed in seeds)


@pytest.mark.slow
def test_prompt_dt_runs_at_unseen_speeds_because_of_its_prompt():
    assert mean_score("cheetah_vel_prompt_dt") >= -25
    assert mean_score("cheetah_vel_prompt_dt", {"policy.use_prompt": False}, seeds=[0]) < -100


@pytest.mark.slow
def test_prompt_dt_runs_in_both_directions():
    assert mean_score("cheetah_dir_prompt_dt") >= 930


@pytest.mark.slow
def test_prompt_dt_learns_from_the_published_files(real_data):
    assert (
        mean_score("cheetah_vel_prompt_dt", {"dataset.path": real_data / "prompt-dt" / "cheetah_vel"}) >= -50
    )


@pytest.mark.slow
def test_metadiffuser_runs_at_unseen_speeds():
    assert mean_score("cheetah_vel_metadiffuser") >= -28


@pytest.mark.slow
def test_metadiffuser_runs_in_both_directions():
    assert mean_score("cheetah_dir_metadiffuser") >= 936


@pytest.mark.slow
def test_metadiffuser_learns_from_the_published_files(real_data):
    overrides = {"dataset.path": real_data / "prompt-dt" / "cheetah_vel"}
    assert mean_score("cheetah_vel_metadiffuser", overrides) >= -45.9
