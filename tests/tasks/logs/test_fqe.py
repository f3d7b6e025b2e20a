"""Fitted Q evaluation, on a problem whose values are known exactly.

From state 0, staying pays 1 and moving pays 0 and leads to state 1. There, staying pays 3, and moving pays 5
and ends the episode. The logs choose at random, and are cut after three steps.
"""

import json

import numpy as np
import pytest
import torch

import dingen
from dingen.rl.coverage import uncovered_share
from dingen.rl.fitted_q import MEMBERS, Backups, fitted_values
from dingen.run.folder import RunFolder
from dingen.run.later import read_later
from dingen.utils.figures import figure
from tests.support.policies import small_config

FQE = {"type": "fqe", "discount": 0.5, "updates": 300}
QUICK = FQE | {"updates": 20}
REWARDS = np.array([[1.0, 0.0], [3.0, 5.0]])


class ByTable(dingen.Policy):
    """Moves in the states where `moves` is 1."""

    class Config(dingen.Policy.Config):
        moves: tuple[int, int] = (0, 0)

    takes_discrete_actions = True

    def __init__(self, config, spec):
        super().__init__(config, spec)
        self.unused = torch.nn.Parameter(torch.zeros(()))

    def loss(self, batch):
        return dingen.Loss.mean(self.unused * batch["rewards"])

    def decide(self, observations):
        return torch.tensor(self.config.moves).float()[observations.long()]


@pytest.fixture
def config(tmp_path):
    dingen.POLICY_REGISTRY.register("by_table")(ByTable)

    def make(moves=(0, 0), chances=(0.5, 0.5), factors=(1.0,), **evaluator):
        rng, steps = np.random.default_rng(0), []
        for task, factor in list(enumerate(factors)) * 100:
            state = 0
            for step in range(3):
                moved = int(rng.random() < chances[state])
                ended = bool(state and moved)
                reward, cut = factor * REWARDS[state, moved], step == 2 and not ended
                steps.append(([state], [moved], reward, [state := state or moved], ended, cut, task))
                if ended:
                    break
        names = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts", "task_ids"
        np.savez(tmp_path / "steps.npz", **dict(zip(names, zip(*steps, strict=True), strict=True)))
        return {
            "env": {"type": "logs"},
            "dataset": {"path": str(tmp_path / "steps.npz")},
            "policy": {"type": "by_table", "moves": list(moves)},
            "evaluator": FQE | evaluator,
            "pipeline": {"train_iter": 1},
        }

    return make


@pytest.mark.parametrize(
    ("moves", "value"), [((0, 0), 1 / (1 - 0.5)), ((1, 0), 0.5 * 3 / (1 - 0.5)), ((1, 1), 0.5 * 5)]
)
def test_it_goes_on_past_a_truncation_and_stops_at_a_termination(moves, value, config):
    result = dingen.serial_pipeline(config(moves))
    assert result.score == pytest.approx(value, abs=0.02)
    (row,) = result.table
    assert value - 0.1 < row["95% from"] < result.score < row["to"] < value + 0.1
    assert (row["uncovered"], result.warnings, result.scored_on) == (0, [], "held-out episodes")


def test_each_task_has_its_own_value(config):
    values = config(factors=(1.0, 2.0, -1.0))
    values["env"]["test_tasks"] = [1, 2]
    assert dingen.serial_pipeline(values).per_task == pytest.approx({1: 4.0, 2: -2.0}, abs=0.04)


@pytest.mark.parametrize(
    ("chances", "value"), [((1, 1), 0.5 * 5), ((1, 0), 0.5 * 3 + 0.25 * 3 + 0.125 * 2 / 0.5)]
)
def test_the_logs_own_return_stands_beside_it(chances, value, config):
    values = config(chances=chances, **QUICK) | {"env": {"type": "logs", "discrete": True}}
    assert dingen.serial_pipeline(values).table[0]["of the logs"] == pytest.approx(value)


def test_a_policy_that_leaves_the_logs_is_warned_of(config, cli, tmp_path):
    values = config((0, 0), (1, 0.001), **QUICK)
    (path := tmp_path / "config.json").write_text(json.dumps(values))
    printed = cli("-m", "serial_pipeline", "-c", path, "--run-dir", "run").output
    for text in (printed, cli("report", "run").output, (tmp_path / "run" / "report.html").read_text()):
        assert "At 33% of logged states the policy acts unlike anything logged" in text


@pytest.mark.parametrize(("shift", "share"), [(0.0, 0.01), (2.0, 0.5)])
def test_coverage_depends_on_the_state(shift, share):
    states = torch.randn(3000, 1)
    logged, again = 2 * (states > 0) + torch.rand(2, 3000, 1)
    # At negative states, that gives actions which are logged only at positive ones.
    chosen = again + shift * (states < 0)
    assert uncovered_share(states, logged, chosen, False) == pytest.approx(share, abs=0.06)


@pytest.mark.parametrize(("action", "share"), [(0, 0.0), (3, 0.97)])
def test_an_action_that_is_never_logged_counts_though_the_logs_explore(action, share):
    logged = torch.eye(4)[torch.multinomial(torch.tensor([0.9, 0.05, 0.05]), 3000, replacement=True)]
    chosen = torch.eye(4)[[action] * 3000]
    assert uncovered_share(torch.randn(3000, 1), logged, chosen, True) == pytest.approx(share, abs=0.03)


def write_steps(path, actions, rewards, **columns):
    steps = np.arange(len(actions))
    seen = np.zeros((len(actions), 1))
    np.savez(path, observations=seen, actions=actions, rewards=rewards, timeouts=steps % 10 == 9, **columns)
    return {
        "env": {"type": "logs"},
        "dataset": {"path": str(path)},
        "policy": {"type": "bc"},
        "evaluator": QUICK,
    }


def test_logs_beyond_the_policys_bounds_are_not_credited_to_its_extreme_action(cli, tmp_path):
    """The reward is the action. The policy can only take 0.2, which is worth 0.4."""
    actions = np.random.default_rng(0).uniform(-1, 1, (500, 1))
    write_steps(tmp_path / "wide.npz", actions, actions[:, 0])
    narrow = write_steps(tmp_path / "narrow.npz", np.full((500, 1), 0.2), np.full(500, 0.2))
    run_dir = dingen.serial_pipeline(narrow, train_iter=1).run_dir
    cli("-m", "eval", "--run-dir", run_dir, "-odataset.path=wide.npz", "-oevaluator.updates=300")
    assert read_later(RunFolder(run_dir))[0].result.score == pytest.approx(0.4, abs=0.05)


def test_a_reward_on_each_last_row_of_truncated_episodes_is_refused(tmp_path):
    values = write_steps(tmp_path / "steps.npz", np.full((200, 1), 0.5), 1.0 * (np.arange(200) % 10 == 9))
    with pytest.raises(dingen.UserError, match="100% of its rewards on the last steps"):
        dingen.serial_pipeline(values)


def test_a_rare_large_reward_at_an_end_leaves_the_other_values_exact():
    inputs, rewards = torch.eye(2)[[0, 1]], torch.tensor([0.1, -20.0])
    backups = Backups(inputs, rewards, inputs, torch.tensor([False, True]), torch.arange(2))
    values = fitted_values(backups, torch.ones(MEMBERS, 2), inputs, 0.9, 300)
    assert values.mean(0).tolist() == pytest.approx([1.0, -20.0], abs=0.1)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"factors": (0.0,)}, "no reward but 0"),
        ({"updates": 19}, "Raise it to 20 or more"),
        ({"context": "own"}, "fqe shows nothing"),
    ],
)
def test_what_could_give_no_estimate_is_refused(settings, words, config):
    with pytest.raises(dingen.UserError, match=words):
        dingen.serial_pipeline(config(**settings))


@pytest.mark.parametrize("name", ["dt", "prompt_dt", "belief", "ad", "diffusion_bc"])
def test_a_policy_with_memory_is_refused(name):
    with pytest.raises(dingen.UserError, match=f"'{name}' has memory"):
        dingen.serial_pipeline(small_config(name) | {"evaluator": QUICK})


@pytest.mark.parametrize(
    ("name", "settings"),
    [("fql", {}), ("sac", {}), ("ppo", {}), ("diffusion_bc", {"replan_every": 1, "model": {"width": 16}})],
)
def test_a_policy_without_memory_is_scored_the_same_each_time(name, settings, cli):
    result = dingen.serial_pipeline(small_config(name, **settings) | {"evaluator": QUICK}, train_iter=2)
    assert f": {figure(result.score)}," in cli("-m", "eval", "--run-dir", result.run_dir).output
    assert all(row["95% from"] < row["discounted return"] < row["to"] for row in result.table)


@pytest.mark.slow
def test_a_sweep_chooses_by_it(config, cli, tmp_path):
    """The logs mostly stay in state 0, so cloning them is worth 2, and the best policy 3."""
    iql = {"type": "iql", "discount": 0.5, "expectile": 0.9, "target_rate": 0.1}
    values = config(chances=(0.3, 0.5)) | {"policy": iql, "pipeline": {"train_iter": 400}}
    (tmp_path / "table.json").write_text(json.dumps(values))
    sweep = {"space": {"policy.inverse_temperature": [0, 10]}}
    (tmp_path / "grid.json").write_text(json.dumps({"configs": ["table.json"], "seeds": [0], "sweep": sweep}))
    assert cli("-m", "benchmark", "-c", "grid.json", "--run-dir", "grid").exit_code == 0
    (final,) = tmp_path.glob("grid/*/*/seed0/result.json")
    assert json.loads(final.read_text())["score"] == pytest.approx(3, abs=0.05)
