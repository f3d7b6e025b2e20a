"""A language model in several processes."""

import sys
from pathlib import Path

import pytest
import torch

import dingen
from tests.support.files import metrics, stored_result
from tests.support.language import group_collector, language_config

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="starts ranks and actors")
CONFIG = """
import os

def rare(responses, answers):
    if os.environ.get("RANK") == "1" and os.path.exists("run/ckpt/iter_000000008"):
        raise KeyError("the judge is down")
    return [text == answer for text, answer in zip(responses, answers)]

main_config = {config!r}
main_config["env"]["rewards"] = dict(rare=rare)
"""


def write_config(model):
    """Few groups carry a signal, so that an update often has fewer rows than ranks, or none."""
    config = language_config(model, max_new_tokens=1, learn={"batch_size": 3, "learning_rate": 1e-3})
    config["pipeline"] |= {"train_iter": 8, "save_freq": 4}
    config |= {"collector": {"group_size": 4}, "evaluator": {"batch_size": 7}}
    Path("config.py").write_text(CONFIG.format(config=config))
    return "-c", "config.py", "--run-dir", "run"


@pytest.mark.slow
def test_two_ranks_equal_one_though_one_may_have_nothing_to_learn_and_a_failing_reward_stops_both(
    tiny_model, python
):
    outcome = python(
        "-m",
        "dingen",
        "-m",
        "distributed_pipeline",
        "--nproc",
        2,
        *write_config(tiny_model),
        "--train-iter",
        100,
    )
    assert outcome.returncode != 0
    assert "The reward 'rare' raised KeyError: 'the judge is down'" in outcome.stderr
    assert ("to the prompt" in outcome.stderr, "Traceback" in outcome.stderr) == (True, False)
    one = dingen.serial_pipeline("config.py", run_dir="one")
    ours, expected = (
        [line[key] for line in metrics(Path(run))[:8] for key in ("loss", "reward")] for run in ("run", "one")
    )
    assert (ours, stored_result(Path("run"))["initial_score"]) == (
        pytest.approx(expected, abs=1e-4),
        one.initial_score,
    )
    assert {round(3 * line["groups_without_signal"]) for line in metrics(one.run_dir)} >= {2, 3}
    weights = (dingen.load_policy(f"{run}/ckpt/iter_000000008").state_dict() for run in ("run", "one"))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-3)


@pytest.mark.slow
def test_it_runs_on_sebulba_with_a_function_from_the_config_file(tiny_model, cli):
    words = "-o", "pipeline.sebulba.actors=1", "-o", "policy.model.lora.rank=2"
    outcome = cli("-m", "sebulba_pipeline", *write_config(tiny_model), *words)
    assert outcome.exit_code == 0, outcome.output
    assert [line["policy_lag"] for line in metrics(Path("run"))] == [0, *[1] * 7]


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
def test_sampling_follows_the_precision(tiny_model, precision, dtype):
    collector, seen = group_collector(tiny_model, {"pipeline.precision": precision}), set()
    layer = collector.policy.model.plain.get_output_embeddings()
    layer.register_forward_hook(lambda _, __, logits: seen.add(logits.dtype))
    assert collector.play(0).columns["log_probs"].dtype == torch.float32
    assert seen == {dtype}
