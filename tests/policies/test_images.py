"""One path takes every policy from pixels to features."""

import json
import logging
from pathlib import Path

import numpy as np
import pytest
import torch

import dingen
from dingen.models.encoders.cnn import SmallCNN
from tests.support.spot import drawn, spot_config

SMALL = {"policy.model.hidden_sizes": [32]}
TRANSFORMER = {"policy.model.width": 16, "policy.model.layers": 1, "policy.context_length": 1}
CHUNKS = {"policy.chunk_length": 1, "policy.model.width": 32, "policy.diffusion.sampling_steps": 5}
ROLLOUTS = {"collector.env_num": 16, "collector.rollout_length": 8, "policy.advantage.discount": 0.01}
SETTINGS = {
    "bc": SMALL,
    "dt": TRANSFORMER,
    "prompt_dt": TRANSFORMER | {"policy.prompt_length": 1, "policy.learn.warmup_iter": 0},
    "iql": SMALL,
    "fql": SMALL | {"policy.flow_steps": 3, "policy.alpha": 10},
    "td3bc": SMALL,
    "rebrac": SMALL | {"policy.actor_penalty": 10},
    "diffusion_bc": CHUNKS | {"policy.learn.ema_decay": None, "policy.diffusion.process.type": "flow"},
    "ppo": SMALL | ROLLOUTS | {"policy.learn.batch_size": 64},
}


def trained(policy, iterations=2, overrides=None, run_dir="run", **env):
    settings = SETTINGS.get(policy, {}) | (overrides or {})
    return dingen.serial_pipeline(spot_config(policy, iterations, **env), overrides=settings, run_dir=run_dir)


def fine_tuned(iterations, **env):
    trained("diffusion_bc", run_dir="first", **env)
    settings = SETTINGS["diffusion_bc"] | ROLLOUTS | {"policy.init_from": "first", "policy.tuned_steps": 2}
    return trained("dppo", iterations, settings, **env)


@pytest.fixture
def passes(monkeypatch):
    """The number of images in each pass of an encoder."""
    counts, forward = [], SmallCNN.forward
    monkeypatch.setattr(SmallCNN, "forward", lambda self, x: counts.append(len(x)) or forward(self, x))
    return counts


@pytest.mark.parametrize("policy", SETTINGS)
def test_it_learns_what_only_the_camera_shows(policy):
    iterations = {"ppo": 25, "fql": 250, "diffusion_bc": 300}.get(policy, 150)
    assert trained(policy, iterations, has_parts=policy in ("bc", "prompt_dt", "ppo")).score > -0.8
    assert not dingen.load_policy("run").idle_parameters()


def test_dppo_keeps_the_encoder_that_its_frozen_steps_read():
    fine_tuned(2)
    before, after = (dingen.load_policy(name).state_dict() for name in ("first", "run"))
    assert all(torch.equal(before[key], after[key]) for key in before if "encoders" in key)
    assert any(not torch.equal(before[key], after[f"tuned_{key}"]) for key in before if "denoiser" in key)


@pytest.mark.parametrize("policy", ["diffusion_bc", "ppo", "dppo"])
def test_the_encoder_runs_once_a_decision(policy, passes):
    fine_tuned(1) if policy == "dppo" else trained(policy)
    loaded = dingen.load_policy("run")
    loaded.reset(explore=True)
    passes.clear()
    loaded.act(drawn(3, 16))
    assert passes == [1]


def test_a_large_camera_is_shrunk_alike_in_logs_in_the_env_and_in_ones_own_loop():
    assert trained("bc", 150, {"policy.image_encoder.image_size": 16}, side=64, has_parts=True).score > -0.8
    policy = dingen.load_policy("run")
    assert dict(policy.spec.observation_parts)["eye"] == (16, 16, 3)
    large, small = (policy.act({"arm": [5.0], "eye": drawn(6, side), "mode": 1}) for side in (64, 16))
    assert large == small
    assert large == pytest.approx(0.5, abs=0.2)
    with pytest.raises(dingen.UserError, match=r"eye holds the value 0\.98.*multiply them by 255"):
        policy.act({"arm": [5.0], "eye": drawn(6, 16) / 255, "mode": 1})
    with pytest.raises(dingen.UserError, match=r"\(16, 32, 3\)"):
        policy.act({"arm": [5.0], "eye": drawn(6, 32)[:16], "mode": 1})


def test_a_demonstration_may_be_plain_arrays_of_a_larger_camera():
    trained("prompt_dt")
    policy, actions = dingen.load_policy("run"), []
    for side in (16, 32):
        policy.reset({"observations": [drawn(1, side)] * 2, "actions": [[0.0]] * 2, "rewards": [0, 1]})
        actions.append(policy.act(drawn(2, 16)))
    assert actions[0] == actions[1]


def test_a_resumed_run_ends_on_the_same_weights(cli):
    trained("bc", 4, {"pipeline.save_freq": 2, "pipeline.keep_checkpoints": 2})
    whole = dingen.load_policy("run").state_dict()
    Path("run/ckpt/iter_000000004").rename("kept")
    Path("run/result.json").unlink()
    assert (
        cli("-m", "serial_pipeline", "-c", "run/config.json", "--run-dir", "run", "--resume").exit_code == 0
    )
    torch.testing.assert_close(dingen.load_policy("run").state_dict(), whole, rtol=0, atol=0)


def test_micro_batches_get_the_shifts_of_the_whole_batch():
    for name, size in (("whole", None), ("parts", 8)):
        trained("bc", 1, {"policy.learn.micro_batch_size": size}, name)
    losses = [json.loads(Path(n, "metrics.jsonl").read_text().splitlines()[-1]) for n in ("whole", "parts")]
    assert losses[0]["loss"] == pytest.approx(losses[1]["loss"], rel=1e-5)


@pytest.mark.parametrize(("policy", "suffix"), [("bc", "onnx"), ("dt", "pt2"), ("diffusion_bc", "pt2")])
def test_an_export_holds_the_encoder(policy, suffix, cli):
    """The command compares the file's answers with the policy's."""
    trained(policy, has_parts=policy == "bc")
    assert cli("export", "run", "--out", f"policy.{suffix}").exit_code == 0


def test_a_planner_refuses_images_and_others_warn(caplog):
    with pytest.raises(dingen.UserError, match=r"'diffuser' plans observations.*image_encoder=null"):
        trained("diffuser")
    with caplog.at_level(logging.WARNING):
        trained("focal")
    assert "'focal' has no image encoder" in caplog.text


def test_a_run_that_took_pixels_as_numbers_keeps_doing_so(cli):
    """Release 1 stored neither the key nor the cameras."""
    score = trained("bc", 2, {"policy.image_encoder": None}).score
    for file in (Path("run/config.json"), *Path("run/ckpt").glob("*/manifest.json")):
        stored = json.loads(file.read_text())
        del stored.get("config", stored)["policy"]["image_encoder"]
        for key in ("cameras", "image_features"):
            stored.get("spec", {}).pop(key, None)
        file.write_text(json.dumps(stored))
    assert dingen.load_policy("run").network.state_dict().popitem(last=False)[1].shape == (32, 768)
    assert f"{score:.2f}" in cli("-m", "eval", "--run-dir", "run").output


def test_collected_images_are_stored_as_bytes_and_train_with_no_simulator(cli):
    Path("spot.json").write_text(json.dumps(spot_config("bc", has_parts=True)))
    assert cli("-m", "collect", "-c", "spot.json", "-o", "dataset.path=logs").exit_code == 0
    assert np.load("logs/observations.camera0.npy").dtype == np.uint8
    config = spot_config("bc", 150) | {"env": {"type": "logs"}, "dataset": {"path": "logs"}, "evaluator": {}}
    assert dingen.serial_pipeline(config, overrides=SMALL, run_dir="run").score > -0.03
    assert dingen.load_policy("run").spec.cameras == ("eye",)
    with pytest.raises(dingen.UserError, match="fqe cannot fit values to images"):
        dingen.serial_pipeline(config, overrides={"evaluator.type": "fqe"})


def test_a_plugins_encoder_gets_each_cameras_shape():
    @dingen.ENCODER_REGISTRY.register("columns")
    class Columns(dingen.ImageEncoder):
        def __init__(self, config, shape):
            super().__init__(config, shape)
            self.linear = torch.nn.Linear(shape[2], config.features)

        def forward(self, images):
            return self.linear(images.mean((1, 2)))

    config = spot_config("bc", 150)
    config["policy"]["image_encoder"] = {"type": "columns", "random_shift": 0}
    assert dingen.serial_pipeline(config, overrides=SMALL).score > -0.8


def test_an_encoder_can_be_copied_to_fine_tune_it():
    assert trained("dt", overrides={"evaluator.type": "finetune", "evaluator.steps": 1}).status == "finished"


def test_an_image_that_was_not_shrunk_is_not_read_as_a_smaller_one():
    trained("bc", overrides={"policy.image_encoder.image_size": 16}, side=32)
    with pytest.raises(dingen.UserError, match=r"each should be \[16, 16, 3\]"):
        dingen.load_policy("run").decide(torch.zeros(1, 32, 32, 3))
    with pytest.raises(dingen.UserError, match="image_size was 16 and is now 128"):
        trained("bc", overrides={"policy.init_from": "run"}, run_dir="other", side=32)


def test_a_plugin_that_builds_on_bc_still_gets_plain_arrays():
    @dingen.POLICY_REGISTRY.register("mine")
    class Mine(dingen.POLICY_REGISTRY.get("bc")):
        def fit_statistics(self, data):
            seen.append(float(torch.from_numpy(data.episodes.observations).max()))

    seen = []
    trained("mine")
    assert seen == [250]


def test_a_replay_buffer_of_images_that_cannot_fit_names_its_capacity(monkeypatch):
    monkeypatch.setattr("dingen.sources.replay.machine_memory", lambda: 10**9)
    with pytest.raises(dingen.UserError, match=r"3\.1 GB.*collector\.capacity"):
        trained("td3bc", overrides={"collector.type": "replay"})
