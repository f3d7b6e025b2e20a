"""A slip in a plugin's code gets one message that points at it."""

from pathlib import Path

import pytest
import torch

import dingen

POLICY = """
import torch

import dingen


@dingen.POLICY_REGISTRY.register("mine")
class Mine(dingen.Policy):
    def __init__(self, config, spec):
        super().__init__(config, spec)
        self.linear = torch.nn.Linear(3, 1)

    def fit_statistics(self, data):
        assert (self.observation_scaler.std != 1).all()

    def updates(self):
        return [dingen.Update("actor", self.loss, self.linear.parameters())]

    def loss(self, batch):
        return dingen.Loss.mean((self.linear(batch["observations"]) - batch["actions"]).square())

    def decide(self, observations):
        return self.linear(observations)


main_config = dict(
    env=dict(type="gym_pendulum", episode_length=5),
    dataset=dict(quality="random"),
    policy=dict(type="mine"),
    pipeline=dict(train_iter=2),
)
"""
RUN = ["-m", "serial_pipeline", "-c", "mine.py"]


def write(old="", new=""):
    assert old in POLICY
    Path("mine.py").write_text(POLICY.replace(old, new))


def test_a_failing_loss_is_named_by_its_line_with_the_batchs_shapes(cli):
    write('batch["actions"]', 'batch["action"]')
    outcome = cli(*RUN)
    assert (outcome.exit_code, "Traceback" in outcome.stderr) == (1, False)
    assert (
        "mine.py, line 20, in loss: KeyError: 'action'. The batch has observations [64, 3]" in outcome.stderr
    )
    with pytest.raises(KeyError):
        cli(*RUN, "--debug")


@pytest.mark.parametrize("ranks", [pytest.param("01", marks=pytest.mark.slow), "1"])
def test_several_ranks_give_one_message(ranks, python):
    slip = f"        assert __import__('os').environ['RANK'] not in '{ranks}', 'a slip'\n"
    write("    def loss(self, batch):\n", "    def loss(self, batch):\n" + slip)
    outcome = python("-m", "dingen", "-m", "distributed_pipeline", "--nproc", 2, "-c", "mine.py")
    assert (outcome.returncode, "Traceback" in outcome.stderr) == (1, False), outcome.stderr
    assert outcome.stderr.count("line 20, in loss: AssertionError: a slip") == 1, outcome.stderr


def test_a_failure_with_no_plugin_in_it_keeps_its_traceback(cli, toy_file, monkeypatch):
    monkeypatch.setattr("dingen.modes.serial.write_report", None)
    with pytest.raises(TypeError):
        cli("-m", "serial_pipeline", "-c", toy_file, "--train-iter", 1)


@pytest.mark.parametrize("evaluator", ["episodes", "action_error"])
def test_actions_of_another_shape_are_refused(evaluator, cli):
    write("return self.linear(observations)", "return self.linear(observations)[:, 0]")
    outcome = cli(*RUN, "-o", f"evaluator.type={evaluator}")
    assert (outcome.exit_code, "shape [10], but 10 environments take [10, 1]" in outcome.stderr) == (2, True)


def test_an_update_with_no_parameters_is_refused_before_a_folder_is_made(cli):
    write("self.linear.parameters()", "[]")
    assert "The update 'actor' has no parameters" in cli(*RUN).stderr
    assert not Path("runs").exists()


def test_weights_in_no_update_get_a_warning_and_fail_the_contract(cli):
    write("self.linear.parameters()", "[self.linear.weight]")
    assert "No update trains linear.bias." in cli(*RUN).stderr
    with pytest.raises(AssertionError, match=r"no update trains linear\.bias"):
        dingen.check_policy("mine.py", checks=["update"])


def test_terms_that_broadcast_over_the_batch_fail_the_contract():
    write('batch["actions"]', 'batch["actions"][:, 0]')
    with pytest.raises(AssertionError, match="4096 terms, and 16384 for twice the batch"):
        dingen.check_policy("mine.py", checks=["update"])


def test_observations_are_standardised_whatever_fit_statistics_does():
    write()
    scaler = dingen.load_policy(dingen.serial_pipeline("mine.py").run_dir).observation_scaler
    assert not torch.equal(scaler.std, torch.ones(3))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-c", "my_idea"], "Install that package"),
        (["-c", "my_other_idea_altogether"], "install the plugin that has it"),
        (["-c", "pendulum_bc", "-o", "policy.type=my_idea"], "A plugin's must be installed first"),
    ],
)
def test_a_forgotten_install_is_named(words, message, cli):
    assert cli("new", "my_idea").exit_code == 0
    assert message in cli("-m", "serial_pipeline", *words).stderr
