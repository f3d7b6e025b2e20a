"""Training on one gymnasium environment, or on one task's logs with none."""

import numpy as np
import pytest

import dingen
from tests.support.logs import episodes, flat, write
from tests.support.single import reach_config

CARTPOLE = {
    "env": {"type": "gym", "id": "CartPole-v1"},
    "policy": {"type": "bc"},
    "pipeline": {"eval_freq": 0},
}


def balancing_log(path, count=12):
    """Steps that push toward the side to which the pole falls."""
    seen = np.random.default_rng(0).normal(0, [0.3, 0.5, 0.05, 0.5], (100 * count, 4))
    pushes = (seen @ [0.05, 0.3, 6, 1] > 0).astype(int)
    ends = np.arange(len(seen)) % 100 == 99
    return write(
        path, {"observations": seen, "action": pushes, "rewards": np.ones(len(seen)), "timeouts": ends}
    )


def test_a_csv_of_discrete_actions_balances_the_pole():
    result = dingen.serial_pipeline(
        CARTPOLE, overrides={"dataset.path": balancing_log("a.csv")}, train_iter=300
    )
    assert (result.scored_on, result.normalised_score) == ("fresh episodes", None)
    assert result.score > 300 > 50 > result.initial_score


def test_with_no_simulator_episodes_are_held_out():
    config = {"env": {"type": "logs"}, "policy": {"type": "bc"}, "dataset": {"path": balancing_log("a.csv")}}
    result = dingen.serial_pipeline(config, train_iter=300)
    assert result.scored_on == "held-out episodes"
    assert result.table[0]["action error"] < 0.1 < 0.4 < result.table[0]["error of the commonest action"]


def test_the_files_of_a_folder_are_pooled(caplog):
    balancing_log("data/run1.csv"), balancing_log("data/run2.csv")
    result = dingen.serial_pipeline(CARTPOLE, overrides={"dataset.path": "data"}, train_iter=2)
    assert (list(result.per_task), "has 2 tasks" in caplog.text) == ([0], True)


def test_a_converted_dataset_brings_its_env_along(cli):
    assert (
        cli("-m", "collect", "-c", "pendulum_bc", "-o", "dataset={path: own, episodes_per_task: 2}").exit_code
        == 0
    )
    assert cli("data", "convert", "own", "other", "--to", "minari").exit_code == 0
    result = dingen.serial_pipeline({"policy": {"type": "iql"}, "dataset": {"path": "other"}}, train_iter=2)
    assert dingen.load_policy(result.run_dir).spec.action_high == (2.0,)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"env.id": None}, "env.id is missing"),
        ({"env.id": "CartPol-v1"}, "Did you mean: `CartPole`"),
        ({"env.id": "this:CartPole-v1"}, "env.id: names a module"),
        ({"env.options": {"speed": 3}}, "env.options do not suit CartPole-v1.*speed"),
        ({"env.id": "CliffWalking-v1"}, "no time limit. Set env.episode_length"),
        ({"env.reference_scores": [5, 1]}, "Put the lower first"),
        ({"dataset.path": "other.npz"}, r"other.npz has observations of shape \(3,\)"),
        (
            {"dataset.columns": {"action": "obs_0", "obs": "obs_*"}},
            "has the action 0.037.*whole numbers 0 to 1",
        ),
        ({"dataset.columns": {"reword": "x"}}, "Did you mean 'rewards'"),
    ],
)
def test_a_mistake_is_named(overrides, words):
    write("other.npz", flat(episodes()))
    with pytest.raises(dingen.UserError, match=words):
        dingen.serial_pipeline(CARTPOLE, overrides={"dataset.path": balancing_log("a.csv"), **overrides})


def test_listed_keys_must_come_in_the_order_of_the_envs_parts():
    steps = np.ones((6, 1))
    np.savez("log.npz", position=steps, goal_x=2 * steps, actions=steps, rewards=steps[:, 0])

    def run(keys):
        dataset = {"path": "log.npz", "horizon": 3, "columns": {"observations": keys}}
        return dingen.serial_pipeline(reach_config("random", "bc", {}) | {"dataset": dataset}, train_iter=1)

    with pytest.raises(dingen.UserError, match=r"as position, goal_x, but .* as goal/x, position"):
        run("position,goal_x")
    assert dingen.load_policy(run("goal_x,position").run_dir).observation_scaler.mean.tolist() == [2, 1]


def test_a_run_on_logs_with_keys_in_another_order_is_not_scored_in_the_env(cli):
    steps = np.arange(30.0)[:, None] / 30
    np.savez("log.npz", position=steps, goal_x=2 * steps, actions=steps, rewards=steps[:, 0])
    dataset = {"path": "log.npz", "horizon": 3, "columns": {"observations": "position,goal_x"}}
    config = {"env": {"type": "logs"}, "dataset": dataset, "policy": {"type": "bc"}}
    dingen.serial_pipeline(config, train_iter=1, run_dir="run")
    outcome = cli("-m", "eval", "--run-dir", "run", "-o", "env.type=gym", "-o", "env.id=Reach-v0")
    assert (outcome.exit_code, "Train with them listed in that order" in outcome.stderr) == (2, True)
