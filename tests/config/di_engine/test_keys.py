"""What DI-engine's keys become, with values worked out from its source."""

import logging
import math
from pathlib import Path

import pytest
from torch import nn

import dingen
from dingen.config.di_engine.detect import is_di_engine
from dingen.config.load import load_config
from dingen.config.mistakes import ConfigError
from dingen.config.overrides import flatten
from dingen.modes.launch import resolve
from dingen.registry import CONFIG_REGISTRY
from tests.config.di_engine.configs import ALGORITHMS, their_config

LEARN, MODEL = "policy.learn.", "policy.model."


def translated(name, written=None, overrides=None):
    return flatten(resolve(their_config(name, written), overrides or {}).to_dict())


def said(caplog, level):
    return "\n".join(record.getMessage() for record in caplog.records if record.levelno == level)


# The algorithm, its keys, and what they must give.
CASES = [
    (
        "td3_bc",
        {"policy.learn": {"alpha": 1.5, "learning_rate_actor": 1e-4, "learning_rate_critic": 2e-3}},
        {"policy.alpha": 1.5, f"{LEARN}learning_rate": 1e-4, "policy.critic_learning_rate": 2e-3},
    ),
    (
        "td3_bc",
        {},
        {
            f"{MODEL}hidden_sizes": [256, 256],
            f"{LEARN}batch_size": 256,
            f"{LEARN}max_grad_norm": 1.0,
            "env.id": "Hopper-v5",
            "dataset.path": "hopper-medium-v2",
            "pipeline.train_iter": 1_000_000,
            "pipeline.eval_freq": 5000,
        },
    ),
    # Three moves of a tenth leave 0.9³ of the way.
    (
        "td3_bc",
        {"policy.learn": {"target_theta": 0.1, "actor_update_freq": 3}},
        {"policy.target_rate": 0.271},
    ),
    (
        "td3_bc",
        {
            "policy.model": {
                "critic_head_hidden_size": 32,
                "critic_head_layer_num": 2,
                "activation": nn.Tanh(),
            }
        },
        {"policy.critic_model.hidden_sizes": [32, 32, 32], "policy.critic_model.activation": "tanh"},
    ),
    (
        "td3_bc",
        {"env": {"type": "pendulum", "act_scale": True}, "policy.collect.data_path": "demos.hdf5"},
        {"policy.unit_actions": True, "env.id": "Pendulum-v1"},
    ),
    (
        "iql",
        {"policy.learn": {"tau": 0.9, "beta": 0.25}, "env.reward_norm": "iql_locomotion"},
        {
            "policy.expectile": 0.9,
            "policy.target_rate": 0.005,
            "policy.inverse_temperature": 4,
            "policy.max_weight": 20,
            "policy.return_range": 1000,
        },
    ),
    (
        "bc",
        {"policy.loss_type": "l1_loss", f"{LEARN}train_epoch": 15, f"{MODEL}actor_head_layer_num": 2},
        {"policy.error": "absolute", "policy.epochs": 15, f"{MODEL}hidden_sizes": [64] * 3},
    ),
    (
        "bc",
        {"policy.continuous": False, f"{MODEL}encoder_hidden_size_list": [8, 4]},
        {f"{MODEL}hidden_sizes": [8, 4, 4], f"{LEARN}learning_rate": 1e-5, f"{LEARN}weight_decay": 1e-4},
    ),
    (
        "dt",
        {
            "policy": {"weight_decay": 0.1, "wt_decay": 0.01},
            "dataset.data_dir_prefix": "d/hopper_expert-v2.pkl",
        },
        {
            f"{LEARN}weight_decay": 0.01,
            f"{LEARN}warmup_iter": 10_000,
            "policy.return_scale": 10,
            "dataset.path": "hopper-expert-v2",
            "pipeline.train_iter": 50_000,
        },
    ),
    (
        "pd",
        {
            "policy.learn": {"gradient_accumulate_every": 4, "update_target_freq": 2, "target_weight": 0.9},
            f"{LEARN}discount_factor": 0.8,
            "env": {"termination_penalty": -100, "returns_scale": 10},
        },
        {
            f"{LEARN}batch_size": 16,
            f"{LEARN}ema_decay": 0.81,
            f"{LEARN}ema_warmup_iter": 500,
            "policy.termination_value": -125,
            "policy.guide.weight": 0.01,
            "policy.guide.standardised": False,
            "policy.diffusion.process.prediction": "sample",
        },
    ),
    (
        "promptdt",
        {"policy.train_num": 2, "env.stop_value": 3},
        {
            "env.test_tasks": [1],
            "env.train_tasks": [0, 2],
            "policy.prompt_length": 2,
            "policy.use_prompt": True,
        },
    ),
    (
        "metadiffuser",
        {
            "policy.model": {
                "dim": 6,
                "encoder_horizon": 3,
                "diffuser_model_cfg": {"condition_guidance_w": 1.6},
            }
        },
        {"policy.context_model.size": 6, "policy.context_length": 3, "policy.diffusion.guidance_weight": 1.6},
    ),
    (
        "sac",
        {"env.collector_env_num": 4, "policy.collect.n_sample": 64, f"{LEARN}update_per_collect": 32},
        {"collector.env_num": 4, "collector.iters_per_step": 2, "policy.discount": 0.99},
    ),
    (
        "sac",
        {"env.collector_env_num": 4, "policy.collect.n_sample": 20, f"{LEARN}update_per_collect": 2},
        {"collector.env_num": 10, "collector.iters_per_step": 1, "pipeline.env_step": 1_000_000},
    ),
    (
        "sac",
        {"policy.learn": {"target_entropy": -1.5, "learning_rate_alpha": 0.01}, f"{MODEL}action_shape": 3},
        {"policy.entropy_per_action": -0.5, "policy.temperature_learning_rate": 0.01},
    ),
    (
        "sac",
        {"policy.learn": {"auto_alpha": False, "alpha": 0.3}, "env": {"type": "mujoco", "env_id": "Ant-v3"}},
        {"policy.learn_temperature": False, "policy.initial_temperature": 0.3, "env.id": "Ant-v4"},
    ),
    (
        # A rollout is 2 epochs of 4 minibatches, and DI-engine counts each.
        "ppo",
        {
            "env": {"collector_env_num": 4, "stop_value": 195},
            "policy.learn": {"epoch_per_collect": 2, "batch_size": 4, "learning_rate": 0.01},
            "policy.eval.evaluator.eval_freq": 80,
        },
        {
            "collector.rollout_length": 4,
            "pipeline.eval_freq": 10,
            "policy.critic_learning_rate": 0.01,
            "env.episode_length": 200,
            "hooks.stop_at_score.score": 195,
            f"{MODEL}hidden_sizes": [128, 128, 64, 64],
        },
    ),
    (
        "ppo",
        {"policy.action_space": "continuous", f"{LEARN}lr_scheduler": {"epoch_num": 15, "min_lr_lambda": 0}},
        {
            "pipeline.train_iter": 15,
            f"{LEARN}schedule": "linear",
            "policy.initial_std": 1 / math.sqrt(math.e),
        },
    ),
]


@pytest.mark.parametrize(("name", "written", "expected"), CASES)
def test_what_the_keys_become(name, written, expected):
    config = translated(name, written)
    for key, value in expected.items():
        assert config[key] == pytest.approx(value), key


def test_a_meta_run_never_stops_by_its_test_score(caplog):
    assert "hooks.stop_at_score.score" not in translated("promptdt", {"env.stop_value": 3})
    assert "env.stop_value=3" in said(caplog, logging.WARNING)


def test_each_key_is_mapped_or_idle_or_warned_of(caplog):
    caplog.set_level(logging.INFO)
    written = {f"{LEARN}alpha": 1.5, "policy.priority": True, f"{LEARN}alpah": 3, "policy.other.eps.end": 0.1}
    translated("td3_bc", written)
    mapped, _, idle = said(caplog, logging.INFO).partition("no effect here")
    assert "  policy.alpha = 1.5  <- policy.learn.alpha\n" in mapped
    assert "  policy.discount = 0.99  <- default of policy.learn.discount_factor\n" in mapped
    assert "policy.other.eps.end: nothing is collected." in idle
    warned = said(caplog, logging.WARNING)
    assert "policy.priority=True: Samples are drawn uniformly." in warned
    assert "policy.learn.alpah: This key is unknown, and is not used. Did you mean 'alpha'?" in warned
    assert "priority" not in idle


@pytest.mark.parametrize("name", ALGORITHMS)
def test_no_key_goes_unmentioned(name, caplog):
    caplog.set_level(logging.INFO)
    translated(name)
    assert [key for key in flatten(their_config(name)) if key not in caplog.text] == ["exp_name"]
    assert "unknown" not in caplog.text


def test_a_default_that_is_not_honoured_is_warned_of(caplog):
    translated("bc")
    assert "policy.learn.optimizer='SGD' (its default): dingen trains with AdamW" in caplog.text


def test_overrides_take_the_keys_of_either():
    overrides = {
        f"{LEARN}learning_rate_critic": 0.5,
        "policy.alpha": 7,
        "policy.model": {"hidden_sizes": [3]},
    }
    config = translated("td3_bc", {f"{LEARN}alpha": 1, "pipeline.train_iter": 9}, overrides)
    assert (config["policy.critic_learning_rate"], config["policy.alpha"]) == (0.5, 7)
    assert (config[f"{MODEL}hidden_sizes"], config["pipeline.train_iter"]) == ([3], 9)
    # DI-engine's DT does not read this key, and ours does.
    key = f"{LEARN}learning_rate"
    assert translated("dt", {key: 0.1})[key] == 0.002
    assert translated("dt", {key: 0.1}, {key: 0.3})[key] == 0.3


def test_another_env_takes_none_of_the_translated_ones_settings():
    config = translated("ppo", overrides={"env.id": "Acrobot-v1"})
    assert (config["env.id"], config["env.episode_length"]) == ("Acrobot-v1", None)
    assert translated("ppo", {"env.type": "atari"}, {"env.id": "Acrobot-v1"})["env.type"] == "gym"
    config = translated("bc", {"env.stop_value": 1}, {"env.type": "logs", "dataset.path": "mine.csv"})
    assert config["evaluator.type"] == "action_error"


def test_data_is_found_where_their_keys_point(caplog):
    Path("data").mkdir()
    for name in ("buffers_0_sub_task_0.hdf5", "buffers_1_sub_task_0.hdf5"):
        Path("data", name).touch()
    written = {"dataset.data_dir_prefix": "data/buffers"}
    assert translated("promptdt", written)["dataset.path"] == str(Path("data").absolute())
    assert "The tasks' parameters are not read" in caplog.text
    Path("data/hopper_medium-v2.hdf5").touch()
    assert translated("iql", {"policy.collect.data_path": "data"})["dataset.path"].endswith("medium-v2.hdf5")
    with pytest.raises(dingen.UserError, match=r"also has hopper_medium-v2\.hdf5"):
        translated("promptdt", written)


def test_all_mistakes_come_at_once_under_the_keys_that_were_written():
    written = {f"{LEARN}alpha": -1, f"{LEARN}actor_update_freq": "two", "env.env_id": "hoper-medium-v2"}
    with pytest.raises(ConfigError) as caught:
        translated("td3_bc", written | {"reward_model.type": "gail"}, {"policy.alpah": 1})
    assert sorted(mistake.key for mistake in caught.value.mistakes) == [
        "env.env_id",
        "policy.alpah",
        "policy.learn.actor_update_freq",
        "policy.learn.alpha (here policy.alpha)",
        "reward_model",
    ]
    assert "Did you mean 'hopper-medium-v2'?" in str(caught.value)
    assert translated("sac", {"reward_model.type": "gail"}, {"reward_model": None})["policy.type"] == "sac"


@pytest.mark.parametrize("junk", [None, "x", -1, [], 0.5, True])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_junk_in_every_key_gives_a_message(name, junk):
    keys = {key for case, written, _ in CASES if case == name for key in flatten(their_config(name, written))}
    with pytest.raises(dingen.UserError):
        translated(name, dict.fromkeys(sorted(keys - {"policy.type", "env.type"}), junk), {"seed": -1})


def test_an_algorithm_that_is_not_shared_is_refused():
    with pytest.raises(dingen.UserError, match=r"translates DI-engine's td3_bc, .*not 'cql'"):
        translated("sac", {"policy.type": "cql"})


def test_our_own_configs_are_never_taken_for_theirs():
    assert not any(is_di_engine(load_config(name)) for name in CONFIG_REGISTRY.names())
    ours = {"env": {"type": "d4rl"}, "policy": {"type": "iql"}}
    assert not is_di_engine(ours | {"env_manager": {"type": "base"}})
    assert not is_di_engine(ours | {"policy": {"type": "iql", "cuda": True}})
    strays = {"env": {"env_id": "x"}, "policy": {"type": "iql", "cuda": True}}
    assert is_di_engine(strays)
    assert not is_di_engine(strays | {"pipeline": {"train_iter": 5}})
    assert not is_di_engine(strays | {"policy": {"type": "mine", "cuda": True, "import_names": ["mine"]}})
