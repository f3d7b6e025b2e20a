"""Observations and actions keep their meaning, whatever their space, unit or bounds."""

import json
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import dingen
from dingen.models.observations import ObservationEncoder
from dingen.models.scalers import Standardizer
from dingen.tasks.control.single import SingleTask
from tests.support.files import same_weights
from tests.support.logs import write

LARGEST = np.finfo(np.float32).max
ACTIONS = {
    "unit": Box(-1, 1, (1,)),
    "whole": Box(-3, 3, (1,), np.int32),
    "switch": Box(0, 1, (1,), bool),
    "inexact": Box(-0.1, 0.1, (1,), np.float64),
    "half": Box(-1, 1, (1,), np.float16),
    "largest": Box(-LARGEST, LARGEST, (1,)),
    "wide": Box(-1e6, 1e6, (1,)),
}


class Echo(gymnasium.Env):
    """Pays for repeating what it shows. It may then spoil the action that it was given."""

    def __init__(self, actions="unit", spoils=False, discrete=False):
        self.action_space, self.spoils, self.discrete = ACTIONS[actions], spoils, discrete
        self.observation_space = Discrete(6, start=1) if discrete else Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = int(self.np_random.integers(1, 7)) if self.discrete else self.np_random.uniform(-1, 1, 1)
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = -abs(float(action[0]) - float(np.sum(self.shown)))
        if self.spoils:
            action *= 0.05
        return self.reset()[0], reward, False, False, {}


gymnasium.register("Echo-v0", Echo, max_episode_steps=10)


@dingen.ENV_REGISTRY.register("echo")
class EchoTask(SingleTask):
    def behaviour(self, quality):
        return super().behaviour(quality) if quality == "random" else lambda seen, *_: seen


def echo(name, policy="bc", train_iter=2, **options):
    config = {
        "env": {"type": "echo", "id": "Echo-v0", "options": options},
        "policy": {"type": policy, "learn": {"learning_rate": 1e-2, "batch_size": 32}},
        "evaluator": {"episodes_per_task": 2},
        "pipeline": {"train_iter": train_iter, "eval_freq": 0},
    }
    collector = {"sac": {"random_steps": 40}, "ppo": {"rollout_length": 8}}.get(policy)
    return dingen.serial_pipeline(config | {"collector": collector}, run_dir=name)


def clone(observations, actions, name="run", policy="bc", train_iter=150, **overrides):
    arrays = {"observations": observations, "actions": actions, "rewards": np.zeros(len(actions))}
    config = {
        "env": {"type": "logs"},
        "dataset": {"path": str(write(f"{name}.npz", arrays)), "horizon": 10},
        "policy": {"type": policy, "learn": {"learning_rate": 1e-2, "schedule": "cosine"}},
        "pipeline": {"train_iter": train_iter, "eval_freq": 0},
    }
    dingen.serial_pipeline(config, overrides=overrides, run_dir=name)
    return dingen.load_policy(name)


SIGNS = np.random.default_rng(0).choice([-1.0, 1.0], (200, 2))
UNIFORM = np.random.default_rng(0).uniform(-1, 1, (200, 1))


@pytest.mark.parametrize(("scale", "offset"), [(1e-7, 0), (1e-30, 0), (1e-3, 1e3), (1e20, 0)])
def test_a_column_that_varies_is_standardised_whatever_its_unit(scale, offset):
    rows = np.array([[offset - scale, 0.1, 0], [offset + scale, 0.1, 0]] * 50_000, dtype=np.float32)
    (scaler := Standardizer((3,))).fit(rows)
    np.testing.assert_allclose(scaler(torch.tensor(rows[:2])), [[-1, 0, 0], [1, 0, 0]], atol=0.05)
    assert scaler.std[1:].tolist() == [1, 1]


def test_whole_numbers_far_from_zero_are_amounts():
    policy = clone(UNIFORM, (1500 + 900 * UNIFORM[:, 0]).astype(int))
    assert not policy.spec.discrete
    (action,) = policy.act([0.5])
    assert action == round(action) == pytest.approx(1950, abs=40)
    with pytest.raises(dingen.UserError, match=r"choices, and the limit is 4,096.*env.discrete=false"):
        clone(UNIFORM, (1e6 * UNIFORM[:, 0]).astype(int), "wide", **{"env.discrete": True})


def test_several_discrete_actions_come_back_as_choices_that_were_logged():
    choices = (SIGNS + 1).astype(int)
    choices[::3, 0] = 2 - choices[::3, 0]
    assert clone(SIGNS, choices).act([1, -1]).tolist() == [2, 0]
    rounded = clone(SIGNS, choices, "iql", "iql", train_iter=2).act([1, -1])
    assert rounded.tolist() == rounded.round().tolist()


def test_fine_tuning_reaches_actions_beyond_the_first_logs(caplog):
    clone(UNIFORM, UNIFORM, "first", train_iter=2)
    tuned = clone(UNIFORM, 3 + 0.2 * UNIFORM, "tuned", **{"policy.init_from": "first"})
    assert tuned.act([0.0]) == pytest.approx([3], abs=0.1)
    assert "go beyond the range that the checkpoint acts in" in caplog.text


@pytest.mark.parametrize("actions", ["largest", "wide"])
def test_cloning_within_bounds_that_are_far_too_wide(actions):
    assert echo("run", train_iter=150, actions=actions).score > -1


def test_a_policy_that_would_explore_all_of_float32_is_refused():
    with pytest.raises(dingen.UserError, match="too wide a range to explore"):
        echo("run", "sac", actions="largest")


@pytest.mark.parametrize("policy", ["bc", "sac", "ppo"])
@pytest.mark.parametrize("actions", ["whole", "inexact", "half"])
def test_every_action_lies_in_its_space(actions, policy):
    assert echo("run", policy, actions=actions).status == "finished"
    if actions == "whole":
        assert ACTIONS[actions].contains(dingen.load_policy("run").act([0.3]))


@pytest.mark.parametrize("policy", ["bc", "sac"])
def test_an_env_that_changes_its_action_changes_nothing_else(policy):
    echo("plain", policy, 4), echo("spoilt", policy, 4, spoils=True)
    assert same_weights("plain", "spoilt")


def test_a_user_who_changes_an_action_does_not_change_the_policys_memory(train):
    policy, runs = dingen.load_policy(train(overrides={"pipeline.train_iter": 2}).run_dir), []
    for factor in (1, 0.05):
        policy.reset([])
        for step in range(4):
            action = policy.act([0.1, 0], -1.0 if step else None)
            runs.append(action.copy())
            action *= factor
        policy.end_episode([0.1, 0], -1.0)
        runs.append(policy.act([0.1, 0]))
    np.testing.assert_equal(runs[:5], runs[5:])


def test_discrete_columns_become_one_hot():
    space = Dict(b=Box(-9, 9, (1,)), a=Discrete(2, start=5), c=MultiDiscrete([2, 3]))
    spec = dingen.Spec((4,), (0.0,), (1.0,), 1, categories=dingen.envs.nested.categories_of(space))
    scaler, raw = ObservationEncoder(spec), torch.tensor([6, 0.5, 0, 2])
    assert scaler(raw).tolist() == [0, 0.5, 0, 0, 0, 1, 1, 0, 0, 0, 1]
    assert (spec.observation_size, scaler.restore(scaler(raw)).tolist()) == (11, raw.tolist())


@pytest.mark.parametrize(
    "policy", ["bc", "dt", "prompt_dt", "belief", "metadiffuser", "iql", "diffusion_bc", "sac", "ppo"]
)
def test_every_kind_of_policy_sees_a_discrete_observation_as_one_hot(policy):
    echo("run", policy, 3, discrete=True)
    states = dingen.load_policy("run").states(torch.tensor([[3.0]]))
    assert states.tolist() == [[0, 0, 0, 1, 0, 0, 0]]


def test_a_checkpoint_that_read_a_discrete_observation_as_a_number_still_does(monkeypatch, cli):
    with monkeypatch.context() as patch:
        patch.setattr("dingen.envs.family.categories_of", lambda space: ())
        score = echo("run", discrete=True).score
    cli("-m", "eval", "--run-dir", "run")
    assert json.loads(Path("run/eval.jsonl").read_text())["score"] == score


def test_minaris_options_and_time_limit_are_used_and_its_code_is_not(caplog):
    rng = np.random.default_rng(0)
    steps = rng.normal(size=(50, 3)), rng.normal(size=(50, 1)).clip(-2, 2), np.zeros(50)
    store = dingen.EpisodeStore.from_episodes([dingen.Episode(*steps)]).described(env_id="Pendulum-v1")
    dingen.save_dataset(store, "logs", "minari")
    metadata = json.loads((path := Path("logs/data/metadata.json")).read_text())
    options = {"g": 2, "xml_file": "/tmp/x.xml", "render_mode": "human"}
    recorded = replace(
        gymnasium.spec("Pendulum-v1"), kwargs=options, max_episode_steps=50, entry_point="os:abort"
    )
    del metadata["dingen"]
    path.write_text(json.dumps(metadata | {"env_spec": recorded.to_json()}))
    dingen.save_dataset(dingen.load_dataset("logs"), "converted")
    for name in ("logs", "converted"):
        result = dingen.serial_pipeline({"dataset": {"path": name}, "policy": {"type": "bc"}}, train_iter=1)
        env = json.loads((result.run_dir / "config.json").read_text())["env"]
        assert (env["options"], result.table[0]["length"]) == ({"g": 2}, 50)
    assert "the option xml_file, which could name code" in caplog.text
    dingen.serial_pipeline(
        "pendulum_bc", overrides={"dataset.path": "logs", "env.options.g": 9}, train_iter=1
    )
    assert "To match it, set env.options.g=2" in caplog.text
