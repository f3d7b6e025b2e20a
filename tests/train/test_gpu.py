"""The GPU path. `make test-gpu` runs those that are not slow, and `pytest -m gpu` all."""

import statistics

import pytest
import torch

import dingen
from tests.support.files import metrics
from tests.support.policies import small_config

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
PLAIN = {
    "device": "cuda",
    "precision": "fp32",
    "tf32": False,
    "compile": False,
    "cuda_graphs": False,
    "train_iter": 24,
}
every_policy = pytest.mark.parametrize("name", dingen.POLICY_REGISTRY.names())


def run(name, hooks=None, **pipeline):
    if name == "grpo":
        pytest.importorskip("transformers")
        # It is exempt from these two, and would refuse them.
        pipeline = {key: value for key, value in pipeline.items() if key not in ("compile", "cuda_graphs")}
    config = small_config(name) | {"hooks": hooks}
    config["pipeline"] |= PLAIN | pipeline
    result = dingen.serial_pipeline(config)
    return [line["loss"] for line in metrics(result.run_dir)], result.score


@every_policy
@pytest.mark.parametrize("setting", [{"cuda_graphs": True}, {"fused_optimiser": False}])
def test_an_exact_setting_changes_no_loss_and_no_score(name, setting, caplog):
    (losses, score), (plain_losses, plain_score) = run(name, **setting), run(name)
    assert [*losses, score] == pytest.approx([*plain_losses, plain_score], rel=1e-2, abs=1e-3)
    assert "without CUDA graphs" not in caplog.text


@every_policy
@pytest.mark.parametrize(
    "setting",
    [
        {"precision": "bf16", "tf32": True},
        {"data_on_device": False},
        pytest.param({"compile": True, "cuda_graphs": True}, marks=pytest.mark.slow),
    ],
)
def test_a_setting_that_rounds_or_draws_otherwise_learns_alike(name, setting):
    assert statistics.mean(run(name, **setting)[0]) == pytest.approx(
        statistics.mean(run(name)[0]), rel=0.3, abs=0.1
    )


@pytest.mark.parametrize("name", ["prompt_dt", "metadiffuser", "iql"])
@pytest.mark.parametrize("on_device", [True, False])
def test_the_host_never_waits_between_log_steps(name, on_device):
    @dingen.HOOK_REGISTRY.register("strict")
    class Strict(dingen.Hook):
        def after_step(self, training):
            torch.cuda.set_sync_debug_mode("error" if 15 <= training.train_iter < 22 else "default")

        def close(self):
            torch.cuda.set_sync_debug_mode("default")

    losses, _ = run(
        name, {"strict": {}}, cuda_graphs=True, data_on_device=on_device, log_freq=24, save_freq=0
    )
    assert losses


def test_a_run_on_the_gpu_resumes_and_loads_on_the_cpu(train):
    train(overrides={"pipeline.device": "cuda"})
    result = train(overrides={"pipeline.device": "cuda"}, train_iter=20, resume=True)
    assert (result.train_iter, dingen.load_policy(result.run_dir).device.type) == (20, "cpu")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_give_the_losses_of_one(python, toy_file, train, tmp_path):
    words = [word for key, value in PLAIN.items() for word in ("-o", f"pipeline.{key}={value}")]
    outcome = python(
        "-m", "dingen", "-m", "distributed_pipeline", "--nproc", 2, "-c", toy_file, "--run-dir", "two", *words
    )
    assert outcome.returncode == 0, outcome.stderr
    one, two = (
        metrics(run_dir) for run_dir in (train(overrides={"pipeline": PLAIN}).run_dir, tmp_path / "two")
    )
    assert [line["loss"] for line in two] == pytest.approx([line["loss"] for line in one], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cheetah_vel_prompt_dt", "cheetah_vel_metadiffuser"])
def test_the_gpus_defaults_reach_the_cpus_scores(name):
    assert statistics.mean(dingen.serial_pipeline(name, seed).score for seed in range(3)) >= -27
