"""`dingen export`."""

import json
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch

import dingen
from dingen.envs.nested import flat_observation
from tests.support.single import reach_config
from tests.support.team import relay_config, relay_family
from tests.support.toy import marked_store, toy_config

ALONE = """
import json, sys, torch
sys.modules["dingen"] = sys.modules["dizoo"] = None
notes = {"dingen.json": ""}
policy = torch.export.load("policy.pt2", extra_files=notes).module()
shapes = json.loads(notes["dingen.json"])["inputs"].values()
print(json.dumps(policy(*(torch.ones(1, *shape[1:]) for shape in shapes))[0].tolist()))
"""


def trained(name, **settings):
    policy = toy_config()["policy"] if name == "prompt_dt" else {"type": name}
    config = toy_config() | {"policy": policy | settings}
    collectors = {"sac": {"random_steps": 40}, "ppo": {"env_num": 2, "rollout_length": 8}}
    return dingen.serial_pipeline(config | {"collector": collectors.get(name)}).run_dir


def exported(run_dir, suffix, cli):
    """Return a function from inputs by name to a list of outputs, and the file's notes."""
    outcome = cli("export", run_dir, "--out", f"policy{suffix}")
    assert outcome.exit_code == 0, outcome.output
    if suffix == ".onnx":
        session = import_module("onnxruntime").InferenceSession("policy.onnx")
        return lambda inputs: session.run(None, inputs), json.loads(
            session.get_modelmeta().custom_metadata_map["dingen.json"]
        )
    files = {"dingen.json": ""}
    module = torch.export.load("policy.pt2", extra_files=files).module().requires_grad_(False)
    notes = json.loads(files["dingen.json"])

    def run(inputs):
        outputs = module(*(torch.as_tensor(inputs[name]) for name in notes["inputs"]))
        return [output.numpy() for output in (outputs if isinstance(outputs, tuple) else [outputs])]

    return run, notes


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_fql_takes_its_noise_as_an_input(suffix, cli):
    policy = dingen.load_policy(run_dir := trained("fql"))
    seen, noise = torch.randn(5, 2), torch.randn(5, 1)
    (actions,) = exported(run_dir, suffix, cli)[0]({"observations": seen.numpy(), "noise": noise.numpy()})
    np.testing.assert_allclose(actions, policy.generate(seen, noise).detach(), atol=1e-5)


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
@pytest.mark.parametrize("name", ["bc", "iql", "td3bc", "sac", "ppo"])
def test_a_policy_with_no_memory_gives_the_same_raw_actions(name, suffix, cli):
    policy = dingen.load_policy(run_dir := trained(name))
    run, _ = exported(run_dir, suffix, cli)
    policy.reset(task=0.5)
    for count in (1, 5):
        seen = np.random.default_rng(0).normal(size=(count, 2)).astype(np.float32)
        inputs = {"observations": seen} | (
            {"task_parameters": np.full((count, 1), 0.5, "f")} if name == "sac" else {}
        )
        np.testing.assert_allclose(run(inputs)[0], [policy.act(row) for row in seen], atol=1e-5)


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("dt", {"context_length": 1}),
        pytest.param("meta_dt", {"target_return": -2.0}, marks=pytest.mark.slow),
        (
            "prompt_dt",
            {"head": "mixture", "prompt_segments": 2, "prompt_columns": [0], "target_return": -2.0},
        ),
    ],
)
def test_a_transformer_gives_the_same_actions_past_the_end_of_its_window(name, settings, suffix, cli):
    policy = dingen.load_policy(run_dir := trained(name, **settings))
    run, notes = exported(run_dir, suffix, cli)
    actor = policy.actor(dingen.Briefing([0], [0], marked_store([0])))
    inputs = {
        key: rows.numpy() for key, rows in getattr(actor, "prompts", {}).items() if key in notes["inputs"]
    }
    inputs["target_returns"] = np.float32([notes["target_return"]])
    memory, rng = np.zeros((1, *notes["inputs"]["memory"][1:]), np.float32), np.random.default_rng(0)
    for _ in range(7):
        seen, reward = rng.random((1, 2), np.float32), rng.random(1, np.float32)
        action, memory = run(inputs | {"observations": seen, "rewards": reward, "memory": memory})
        np.testing.assert_allclose(action, actor(seen, reward), atol=1e-4)
    if suffix == ".pt2":
        with pytest.raises(AssertionError, match="Guard failed"):
            run(inputs | {"observations": seen[:, :1], "rewards": reward, "memory": memory})


@pytest.mark.slow
def test_a_discrete_dt_acts_where_dingen_cannot_be_imported(cli, python):
    run_dir = dingen.serial_pipeline(reach_config("expert", "dt", {}, discrete=True), train_iter=5).run_dir
    assert "memory [N, 5, 6]" in cli("export", run_dir, "--out", "policy.pt2").stdout
    outcome = python("-c", ALONE)
    assert json.loads(outcome.stdout) in ([-1], [0], [1]), outcome.stderr


@pytest.mark.parametrize(
    ("name", "out", "words"),
    [
        ("metadiffuser", "a.onnx", "'metadiffuser' cannot be exported"),
        ("bc", "a.pt", "End it in .onnx"),
        ("bc", "mine.pt2", "already exists"),
    ],
)
def test_what_cannot_be_done_is_refused(name, out, words, cli):
    Path("mine.pt2").write_text("mine")
    outcome = cli("export", trained(name), "--out", out)
    assert (outcome.exit_code, words in outcome.stderr) == (2, True)
    assert ({path.name for path in Path().iterdir()}, Path("mine.pt2").read_text()) == (
        {"runs", "mine.pt2"},
        "mine",
    )


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_a_diffusion_policy_takes_its_noise_and_gives_a_chunk(suffix, cli):
    small = {"model": {"width": 8, "layers": 1}, "diffusion": {"process": {"steps": 2}}, "replan_every": 3}
    policy = dingen.load_policy(run_dir := trained("diffusion_bc", **small))
    run, notes = exported(run_dir, suffix, cli)
    assert notes["inputs"] == {"observations": [None, 2], "noise": [None, 3, 4, 1]}
    seen, noise = torch.randn(5, 2), torch.randn(5, 3, 4, 1)
    (actions,) = run({"observations": seen.numpy(), "noise": noise.numpy()})
    assert actions.shape == (5, 3, 1)
    np.testing.assert_allclose(actions, policy.chunks.generate(seen, noise).detach(), atol=1e-4)


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_a_diffusion_policy_takes_its_past_observations(suffix, cli):
    small = {"model": {"width": 8, "layers": 1}, "diffusion": {"process": {"steps": 2}}}
    policy = dingen.load_policy(
        run_dir := trained("diffusion_bc", **small, observation_steps=3, relative_to=0)
    )
    run, notes = exported(run_dir, suffix, cli)
    assert notes["inputs"]["observations"] == [None, 3, 2]
    seen, noise = 0.1 * torch.randn(5, 3, 2), torch.randn(5, 3, 4, 1)
    (actions,) = run({"observations": seen.numpy(), "noise": noise.numpy()})
    np.testing.assert_allclose(actions, policy.chunks.generate(seen, noise).detach(), atol=1e-4)


@pytest.mark.parametrize(("suffix", "memory"), [(".pt2", True), (".onnx", False)])
@pytest.mark.slow
def test_sable_gives_the_teams_actions(suffix, memory, cli):
    run_dir = dingen.serial_pipeline(relay_config({"memory": memory}, agents=2), train_iter=10).run_dir
    policy, env = dingen.load_policy(run_dir), relay_family(agents=2).make_env(())
    run, notes = exported(run_dir, suffix, cli)
    observation, carried = env.reset(seed=0)[0], [np.zeros((1, policy.memory_size), np.float32)] * memory
    for _ in range(4):
        inputs = [flat_observation(observation)[None], *carried]
        actions, *carried = run(dict(zip(notes["inputs"], inputs, strict=True)))
        assert actions[0].tolist() == policy.act(observation).tolist()
        observation = env.step(actions[0])[0]
