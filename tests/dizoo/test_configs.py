import statistics

import numpy as np
import pytest

import dingen
from dingen.config.load import load_config
from dingen.config.validate import validate_config
from dingen.tasks.episodes.generate import Order, behaviour_data, behaviour_rollouts
from dizoo.plugin import D4RL_PAPERS
from tests.dizoo.zoo import CONFIGS, family
from tests.support.files import metrics

LITTLE_DATA = {
    "dataset": {"episodes_per_task": 1, "prompt_episodes_per_task": 0},
    "env": {"train_tasks": [0], "test_tasks": [1]},
    "evaluator.episodes_per_task": 1,
}


@pytest.mark.parametrize("name", CONFIGS)
def test_every_zoo_config_is_valid_and_so_is_what_its_run_stores(name):
    config = validate_config(load_config(name))
    assert config.exp_name == name
    assert validate_config(config.to_dict()).to_dict() == config.to_dict()


def quick_for_one_of_each_recipe(name):
    is_quick = name.startswith(
        (
            "cheetah_vel_",
            "point_robot_",
            "pendulum_",
            "lbf_5x5",
            "hopper_diffuser",
            "ml1_reach_prompt",
            "pusht_dppo",
        )
    )
    is_quick &= not name.startswith("cheetah_vel_") or name.endswith(("belief", "metadiffuser", "prompt_dt"))
    return pytest.param(name, marks=() if is_quick and "_paper" not in name else pytest.mark.slow)


@pytest.mark.parametrize(
    "name",
    [
        quick_for_one_of_each_recipe(name)
        for name in CONFIGS
        if load_config(name)["env"]["type"] not in ("prompts", "images") and name not in D4RL_PAPERS
    ],
)
def test_every_zoo_config_runs(name, monkeypatch):
    """Two tasks, short episodes and no report keep this quick."""
    tasks = dingen.ENV_REGISTRY.get(load_config(name)["env"]["type"])
    is_single = len(tasks.tasks) == 1
    monkeypatch.setattr(tasks, "tasks", tasks.tasks[:2])
    monkeypatch.setattr(tasks, "episode_length", 40 if is_single else min(tasks.episode_length, 40))
    monkeypatch.setattr("dingen.modes.serial.write_report", lambda *_: None)
    overrides = LITTLE_DATA | {"policy.learn.batch_size": 8} | ({"env": {}} if is_single else {})
    if validate_config(load_config(name)).evaluator.type == "adaptation":
        overrides["evaluator.episodes"] = 2
        overrides["evaluator.trials_per_task"] = overrides.pop("evaluator.episodes_per_task")
    overrides |= {"policy.replan_every": 4} if name.endswith("metadiffuser_paper") else {}
    overrides |= {"collector.random_steps": 100} if name.endswith("_sac") else {}
    overrides |= {"evaluator.steps": 2} if name.endswith("_finetune") else {}
    needs_a_file = "diffusion_bc_paper" in name or name.startswith("pusht")
    overrides |= {"dataset.path": None, "dataset.quality": "random"} if needs_a_file else {}
    if issubclass(dingen.POLICY_REGISTRY.get(load_config(name)["policy"]["type"]), dingen.OnPolicy):
        overrides |= {"collector": {"env_num": 2, "rollout_length": 4, "workers": 0}}
    if pretraining := load_config(name)["policy"].get("init_from"):
        little = overrides | {"dataset.path": None, "dataset.quality": "random", "collector": None}
        overrides |= {
            "policy.init_from": dingen.serial_pipeline(pretraining, overrides=little, train_iter=1).run_dir,
            "policy.critic_warmup_iter": 1,
        }
    result = dingen.serial_pipeline(name, overrides=overrides, train_iter=2)
    assert result.status == "finished"
    assert np.isfinite(metrics(result.run_dir)[-1]["loss"])
    scored_on = "seen tasks" if name.endswith("_sac") else "held-out tasks"
    assert result.scored_on == ("fresh episodes" if is_single else scored_on)


def test_the_published_files_train_as_they_are(real_data):
    overrides = {"dataset.path": real_data / "prompt-dt" / "cheetah_vel", "evaluator.episodes_per_task": 1}
    result = dingen.serial_pipeline("cheetah_vel_prompt_dt", overrides=overrides, train_iter=20)
    assert list(result.per_task) == [2, 7, 15, 23, 26]
    assert statistics.mean(row["demonstrations"] for row in result.table) == pytest.approx(-19.2, abs=0.05)


@pytest.mark.slow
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
    assert mean_score("cheetah_vel_prompt_dt") >= -35
    assert mean_score("cheetah_vel_prompt_dt_speeds") >= -25
    assert mean_score("cheetah_vel_prompt_dt_speeds", {"policy.use_prompt": False}, seeds=[0]) < -100


@pytest.mark.slow
def test_prompt_dt_runs_in_both_directions():
    assert mean_score("cheetah_dir_prompt_dt") >= 930


@pytest.mark.slow
def test_prompt_dt_learns_from_the_published_files(real_data):
    assert (
        mean_score("cheetah_vel_prompt_dt_speeds", {"dataset.path": real_data / "prompt-dt" / "cheetah_vel"})
        >= -50
    )


@pytest.mark.slow
def test_metadiffuser_runs_at_unseen_speeds():
    assert mean_score("cheetah_vel_metadiffuser") >= -25


@pytest.mark.slow
def test_metadiffuser_runs_in_both_directions():
    assert mean_score("cheetah_dir_metadiffuser") >= 936


@pytest.mark.slow
def test_metadiffuser_learns_from_the_published_files(real_data):
    overrides = {"dataset.path": real_data / "prompt-dt" / "cheetah_vel"}
    assert mean_score("cheetah_vel_metadiffuser_tuned", overrides) >= -45.9


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["point_robot", "ant_dir", "hopper_param", "walker_param", "ml1_reach", "ml1_pick_place"]
)
def test_prompt_dt_closes_nine_tenths_of_the_gap_to_the_behaviour_policy(name):
    tasks = family(name)
    expert, random = (
        np.mean([r.episode.rewards.sum() for r in behaviour_rollouts(tasks, quality, tasks.test_tasks, 10)])
        for quality in ("expert", "random")
    )
    assert mean_score(f"{name}_prompt_dt") >= random + 0.9 * (expert - random)


@pytest.mark.slow
@pytest.mark.parametrize(("policy", "least"), [("belief", -64), ("metadiffuser", -45), ("prompt_dt", -80)])
def test_it_adapts_on_mixed_cheetah_logs_with_no_demonstration(policy, least):
    overrides = {"dataset.quality": "mixed", "evaluator.type": "adaptation"}
    assert mean_score(f"cheetah_vel_{policy}", overrides) >= least
