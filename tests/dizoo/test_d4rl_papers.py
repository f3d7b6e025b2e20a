"""The configs that carry the published settings for D4RL."""

from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import dingen
from dingen.config.overrides import flatten
from dingen.data.finding.d4rl_ids import DATASETS
from dingen.modes.launch import plan
from dizoo.plugin import D4RL_PAPERS
from tests.support.logs import write

GRID = Path(__file__).parents[2] / "entry" / "d4rl_locomotion.yaml"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "walker2d_medium_expert_iql",
            {"policy.expectile": 0.7, "policy.inverse_temperature": 3, "policy.return_range": 1000},
        ),
        (
            "antmaze_large_play_iql",
            {"policy.expectile": 0.9, "policy.reward_shift": -1, "policy.return_range": None},
        ),
        (
            "hopper_medium_replay_rebrac",
            {"policy.actor_penalty": 0.05, "policy.critic_penalty": 0.5, "policy.learn.batch_size": 1024},
        ),
        ("antmaze_umaze_rebrac", {"policy.discount": 0.999, "policy.reward_scale": 100, "env.type": "d4rl"}),
        ("antmaze_large_diverse_fql", {"policy.alpha": 3, "pipeline.train_iter": 500_000}),
        (
            "halfcheetah_medium_td3bc",
            {"policy.alpha": 2.5, "env.id": "HalfCheetah-v5", "env.old_capsule_inertia": True},
        ),
    ],
)
def test_settings_follow_the_dataset(name, expected):
    config = flatten(plan("serial_pipeline", f"{name}_paper", [], {}, None, False)[0].config.to_dict())
    assert {key: config[key] for key in expected} == expected


def test_the_grid_has_every_locomotion_config_once():
    listed = yaml.safe_load(GRID.read_text())["configs"]
    assert sorted(listed) == sorted(name for name in D4RL_PAPERS if not name.startswith("antmaze"))


def one_of_each_method():
    quick = ("hopper_medium_iql_paper", "antmaze_umaze_rebrac_paper")
    return [
        pytest.param(name, marks=() if name in quick else pytest.mark.slow)
        for name, (dataset, _) in D4RL_PAPERS.items()
        if dataset in ("hopper-medium-v2", "halfcheetah-medium-v2", "antmaze-umaze-v2")
    ]


@pytest.mark.parametrize("name", one_of_each_method())
def test_it_trains(name, monkeypatch):
    monkeypatch.setattr("dingen.modes.serial.write_report", lambda *_: None)
    monkeypatch.setenv("D4RL_DATASET_DIR", str(Path().absolute()))
    dataset, method = D4RL_PAPERS[name]
    robot, rng = dataset.partition("-")[0], np.random.default_rng(0)
    states, actions = {"hopper": (11, 3), "halfcheetah": (17, 6), "antmaze": (29, 8)}[robot]
    rows = {
        "observations": 5 + rng.random((400, states)),
        "actions": rng.uniform(-1, 1, (400, actions)),
        "rewards": rng.random(400),
        "terminals": np.zeros(400),
        "timeouts": np.arange(400) % 40 == 39,
    }
    write(DATASETS[dataset].file_name, rows)
    scoring = {"env.episode_length": 3, "evaluator.episodes_per_task": 1}
    if robot == "antmaze":
        scoring = {"env.type": "logs", "evaluator": None}
    result = dingen.serial_pipeline(name, overrides=scoring, train_iter=2)
    assert np.isfinite(result.score)
    seen = dingen.load_policy(result.run_dir, device="cpu").states(torch.full((1, states), 5.5))
    is_raw = method in ("iql", "rebrac", "fql")
    assert float(seen.mean()) == pytest.approx(5.5 * is_raw, abs=0.2)


def test_observations_stay_raw_when_learning_online_too(monkeypatch):
    monkeypatch.setattr("dingen.modes.serial.write_report", lambda *_: None)
    config = {
        "env": {"type": "gym_pendulum", "episode_length": 5},
        "policy": {"type": "td3bc", "raw_observations": True},
        "collector": {"type": "replay", "random_steps": 16},
    }
    policy = dingen.load_policy(dingen.serial_pipeline(config, train_iter=2).run_dir, device="cpu")
    assert policy.states(torch.tensor([[1.0, 2.0, 3.0]])).tolist() == [[1, 2, 3]]
