"""Each mistake ends with status 2 and one message that names the cause and the fix, and leaves no run."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.files import pickled_episode, snapshot, write_pickle, write_prompt_files


def assert_refused(outcome, *words):
    assert outcome.exit_code == 2, outcome.output
    assert "Traceback" not in outcome.output
    (message,) = [line for line in outcome.stderr.splitlines() if line.startswith("Error: ")]
    for word in words:
        assert word in message
    assert not Path("runs").exists()


@pytest.fixture
def attempt(cli, toy_file):
    return lambda *words: cli("-m", "serial_pipeline", "-c", toy_file, *words)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("polcy.use_prompt=false", ["polcy", "'policy'"]),
        ("policy.use_promt=false", ["policy.use_promt", "'use_prompt'"]),
        ("policy.learn.batchsize=3", ["policy.learn.batchsize", "'batch_size'"]),
        ("policy.batch_size=3", ["policy.batch_size", "'learn.batch_size'"]),
        ("policy.model.widht=3", ["policy.model.widht", "'width'"]),
        ("evaluator.zzz=3", ["evaluator.zzz", "episodes_per_task"]),
        ("policy.learn.batch_size=many", ["policy.learn.batch_size", "integer", "'many'"]),
        ("policy.learn.batch_size=1.5", ["policy.learn.batch_size", "integer"]),
        ("policy.learn.batch_size=true", ["policy.learn.batch_size", "number"]),
        ("policy.learn.batch_size=-4", ["policy.learn.batch_size", "greater than or equal to 1", "-4"]),
        ("policy.learn.learning_rate=nan", ["policy.learn.learning_rate", "finite"]),
        ("policy.learn=3", ["policy.learn", "section"]),
        ("policy=prompt_dt", ["policy", "section"]),
        ("policy.head=gmm", ["policy.head", "'mixture'"]),
        ("policy.type=promt_dt", ["policy.type", "'prompt_dt'"]),
        ("policy.model.type=prompt_transfomer", ["policy.model.type", "'prompt_transformer'"]),
        ("policy.model.type=mlp", ["policy.model.type", "PromptTransformer"]),
        ("policy.model.heads=5", ["policy.model.heads", "16"]),
        ("env.type=cheeta_vel", ["env.type", "'cheetah_vel'"]),
        ("env.type=null", ["env.type", "missing", "cheetah_vel"]),
        ("hooks.countr={}", ["hooks.countr", "'counter'"]),
        ("hooks.mishap.att=1", ["hooks.mishap.att", "'at'"]),
        ("policy.import_names=[no_such_module]", ["policy.import_names", "no_such_module"]),
        ("policy.import_names=module", ["policy.import_names", "list"]),
        ("env.train_tasks=[0,1,2]", ["[2]", "env.train_tasks", "env.test_tasks"]),
        ("env.test_tasks=[40]", ["env.test_tasks", "0 to 9"]),
        ("dataset.path=nowhere", ["nowhere", "does not exist"]),
        ("dataset.path=''", ["dataset.path", "empty"]),
        ("policy.init_from=nowhere", ["nowhere", "no checkpoint"]),
        ("pipeline.device=gpu", ["pipeline.device", "cuda"]),
        ("pipeline.env_step=100", ["--env-step", "--train-iter"]),
        ("collector.env_num=2", ["collector", "logged data"]),
        ("seed=-1", ["seed", "-1"]),
        ("exp_name.x=1", ["exp_name", "not a section"]),
        ("policy.use_prompt", ["KEY=VALUE"]),
    ],
)
def test_bad_setting(attempt, override, words):
    assert_refused(attempt("-o", override), *words)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("c.py", "x = 1\nmain_config = dict(\n", ["c.py, line 2", "syntax error"]),
        ("c.py", "config = {}\n", ["c.py", "main_config"]),
        ("c.py", "\n\nmain_config = EasyDict()\n", ["c.py, line 3", "EasyDict"]),
        ("c.py", "main_config = (dict(),)\n", ["main_config", "tuple"]),
        ("c.py", "main_config = dict(seed=1)\ncreate_config = dict(seed=2)\n", ["seed", "Keep one"]),
        ("c.yaml", "env:\n  type: toy\n policy: x\n", ["c.yaml, line 3", "syntax error"]),
        ("c.yaml", "", ["c.yaml", "no settings"]),
        ("c.yaml", "seed: 1\nseed: 2\n", ["'seed'", "twice"]),
        ("c.yaml", "seed: !!python/name:os.getpid\n", ["c.yaml, line 1"]),
        ("c.json", '{"seed": 1, "seed": 2}', ["'seed'", "twice"]),
        ("c.json", '{"env": {"type": "toy"}', ["c.json", "syntax error"]),
        ("c.json", '{"create_config": {}}', ["c.json", "main_config"]),
        ("c.json", "\0\0\0", ["c.json", "not a text file"]),
        ("c.toml", "seed = 1", ["c.toml", ".yaml"]),
    ],
)
def test_bad_config_file(cli, name, text, words):
    Path(name).write_text(text)
    assert_refused(cli("-m", "serial_pipeline", "-c", name), *words)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["-m", "serial_pipeline", "-c", "absent.py"], ["absent.py"]),
        (["-m", "serial_pipeline", "-c", "cheetah_vel_promt_dt"], ["'cheetah_vel_prompt_dt'"]),
        (["-m", "serial", "-c", "cheetah_vel_prompt_dt"], ["serial_pipeline"]),
        (["-m", "serial_pipeline"], ["-c CONFIG"]),
        (["-c", "cheetah_vel_prompt_dt"], ["-m serial_pipeline"]),
        (["-m", "serial_pipeline", "-c", "cheetah_vel_prompt_dt", "-s", "1", "-s", "1"], ["twice"]),
        (["-m", "serial_pipeline", "-c", "cheetah_vel_prompt_dt", "--train-iter", "0"], ["--train-iter"]),
        (["-m", "eval", "--run-dir", "absent"], ["absent", "config.json"]),
        (["-m", "eval", "-c", "cheetah_vel_prompt_dt"], ["--run-dir"]),
        (["-m", "collect", "-c", "cheetah_vel_prompt_dt"], ["dataset.path"]),
        (["-q", "polcy"], ["'policy'"]),
        (["-q", "policy", "sca"], ["'sac'"]),
        (["data", "info", "absent"], ["absent", "does not exist"]),
    ],
)
def test_bad_command(cli, words, expected):
    assert_refused(cli(*words), *expected)


def test_empty_dataset(attempt):
    Path("data").mkdir()
    assert_refused(attempt("-o", "dataset.path=data"), "data", "is empty")
    write_pickle(Path("data/toy-0-expert.pkl"), [])
    assert_refused(attempt("-o", "dataset.path=data"), "toy-0-expert.pkl", "no episodes")


def test_nan_is_located(attempt, cli):
    episodes = [pickled_episode(), pickled_episode()]
    episodes[1]["actions"][9] = np.nan
    write_pickle(write_prompt_files(Path("data")) / "toy-4-expert.pkl", episodes)
    assert_refused(attempt("-o", "dataset.path=data"), "toy-4-expert.pkl, episode 1, row 9", "NaN in actions")
    assert_refused(cli("data", "info", "data"), "toy-4-expert.pkl, episode 1, row 9")


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"observation_size": 3}, ["(3,)", "(2,)", "'toy'"]),
        ({"tasks": [0, 1, 2]}, ["[7]", "demonstration"]),
        ({"tasks": [2, 7]}, ["none is a training task"]),
        ({"tasks": [0, 2, 7, 10]}, ["[10]", "0 to 9"]),
        ({"family": "cheetah_dir"}, ["cheetah_dir", "env.type"]),
    ],
)
def test_data_that_does_not_fit_the_env(attempt, files, words):
    write_prompt_files(Path("data"), **files)
    assert_refused(attempt("-o", "dataset.path=data"), *words)


def test_pickle_with_code_is_not_run(attempt):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("was_run",)

    write_pickle(Path("data/toy-0-expert.pkl"), [MakesAFolder()])
    assert_refused(attempt("-o", "dataset.path=data"), "toy-0-expert.pkl", "mkdir", "not plain data")
    assert not Path("was_run").exists()


def test_cuda_without_a_gpu(attempt, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert_refused(attempt("-o", "pipeline.device=cuda"), "pipeline.device", "no GPU", "cpu")


def test_a_run_is_never_overwritten(attempt):
    assert attempt("--run-dir", "out/seed1", "-s", 1).exit_code == 0
    before = snapshot(Path("out"))
    assert_refused(attempt("--run-dir", "out/seed1"), "already holds a run", "--resume")
    assert_refused(attempt("--run-dir", "out", "-s", 0, "-s", 1), "seed1", "--resume")
    assert_refused(attempt("--run-dir", "out"), "seed1", "--resume")
    assert snapshot(Path("out")) == before


def test_a_users_own_config_json_is_never_overwritten(attempt, toy_file):
    Path("mine").mkdir()
    Path("mine/config.json").write_text(toy_file.read_text())
    assert_refused(attempt("--run-dir", "mine", "--resume"), "config.json", "would be lost")
    assert Path("mine/config.json").read_text() == toy_file.read_text()


def test_run_folder_that_is_a_file(attempt, toy_file):
    assert_refused(attempt("--run-dir", toy_file), "toy.json", "--run-dir")


def test_debug_adds_the_traceback(attempt):
    outcome = attempt("-o", "polcy.x=1", "--debug")
    assert outcome.exit_code == 2
    assert "Traceback" in outcome.stderr
