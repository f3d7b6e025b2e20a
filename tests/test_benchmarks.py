import json

import pytest


@pytest.mark.slow
def test_the_prompt_dt_benchmark_ends_with_its_ratios(python, repository):
    small = [
        "policy.learn.batch_size=35",
        "policy.model={width: 16, layers: 2}",
        "dataset={episodes_per_task: 1, prompt_episodes_per_task: 0}",
        "evaluator.episodes_per_task=1",
    ]
    words = [word for assignment in small for word in ("-o", assignment)]
    outcome = python(repository / "benchmarks" / "prompt_dt.py", "--json", "--rounds", 1, *words)
    assert outcome.returncode == 0, outcome.stderr
    ratios = json.loads(outcome.stdout.splitlines()[-1])
    assert list(ratios) == ["update", "batch", "evaluation"]
    assert all(ratio > 0 for ratio in ratios.values())


@pytest.mark.slow
def test_the_metadiffuser_benchmark_ends_with_its_ratio(python, repository):
    outcome = python(repository / "benchmarks" / "metadiffuser.py", "--json", "--rounds", 1)
    assert outcome.returncode == 0, outcome.stderr
    assert json.loads(outcome.stdout.splitlines()[-1])["decisions"] > 0


@pytest.mark.slow
def test_the_loading_benchmark_ends_with_its_ratio(python, repository):
    outcome = python(repository / "benchmarks" / "loading.py", "--json", "--steps", 2000)
    assert outcome.returncode == 0, outcome.stderr
    assert json.loads(outcome.stdout.splitlines()[-1])["ready"] > 0


@pytest.mark.slow
def test_the_offline_benchmark_installs_its_peer_and_ends_with_its_ratios(python, repository):
    outcome = python(repository / "benchmarks" / "offline.py", "--json", "--updates", 20, "--episodes", 1)
    assert outcome.returncode == 0, outcome.stderr
    assert list(json.loads(outcome.stdout.splitlines()[-1])) == ["bc", "td3bc", "iql", "dt"]


@pytest.mark.slow
def test_the_jax_benchmark_installs_its_peer_and_ends_with_its_ratios(python, repository):
    words = "--json", "--updates", 100, "--episodes", 1, "--no-compile"
    outcome = python(repository / "benchmarks" / "offline_jax.py", *words)
    assert outcome.returncode == 0, outcome.stderr
    assert list(json.loads(outcome.stdout.splitlines()[-1])) == ["iql", "td3bc"]


@pytest.mark.slow
def test_the_grpo_benchmark_installs_its_peer_and_ends_with_its_ratio(python, repository, tiny_model):
    small = ["-o", f"policy.model.name={tiny_model}", "-o", "policy.max_prompt_tokens=100"]
    outcome = python(repository / "benchmarks" / "grpo.py", "--json", "--updates", 2, *small)
    assert outcome.returncode == 0, outcome.stderr
    assert json.loads(outcome.stdout.splitlines()[-1])["samples"] > 0


@pytest.mark.parametrize(
    ("name", "words", "measures"),
    [
        ("dppo", ["--rounds", 1, "-o", "collector={env_num: 2, rollout_length: 4}"], ["update"]),
        ("sable", ["--rounds", 1, "--most-agents", 32, "--plot", "agents.png"], ["update", "memory"]),
        pytest.param("sebulba", ["--seeds", 1, "--env-step", 5000], ["env_steps"], marks=pytest.mark.slow),
    ],
)
def test_an_on_policy_benchmark_ends_with_its_ratios(name, words, measures, python, repository):
    outcome = python(repository / "benchmarks" / f"{name}.py", "--json", *words)
    assert outcome.returncode == 0, outcome.stderr
    assert list(json.loads(outcome.stdout.splitlines()[-1])) == measures
