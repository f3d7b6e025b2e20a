from dataclasses import replace
from pathlib import Path

import pytest
import torch

import dingen
from dingen.config.describe import settings
from dingen.data.formats import native
from dingen.tasks.episodes.generate import Order, behaviour_data
from dingen.utils.system.devices import choose_device
from tests.support.files import metrics, same_weights, stored_result
from tests.support.toy import toy_family


@pytest.mark.parametrize(("split", "unseen"), [("test", (2, 7)), ("validation", (2, 7, 3, 8))])
def test_held_out_data_reaches_no_weight_and_no_statistic(train, split, unseen):
    store = behaviour_data(toy_family(), "expert", Order(3, 2, 0))

    def run_with_altered(tasks, name):
        episodes = [
            replace(e, observations=e.observations + 5, actions=-e.actions, rewards=e.rewards * 9)
            if e.task in tasks
            else e
            for e in store
        ]
        native.write(dingen.EpisodeStore.from_episodes(episodes), Path(f"{name}-data"))
        return train(name, {"dataset.path": f"{name}-data", "evaluator.split": split})

    clean, altered = run_with_altered((), "clean"), run_with_altered(unseen, "altered")
    assert same_weights(clean.run_dir, altered.run_dir)
    assert clean.score != altered.score
    assert clean.scored_on == {"test": "held-out tasks", "validation": "validation tasks"}[split]
    assert not same_weights(clean.run_dir, run_with_altered((0,), "control").run_dir)


def test_evaluating_logging_and_saving_change_no_weight(train):
    noisy = {"policy.model.dropout": 0.2, "policy.learn.ema_decay": 0.9}
    often = train("often", noisy | {"pipeline": {"eval_freq": 1, "log_freq": 1, "save_freq": 1}})
    assert same_weights(train("never", noisy | {"pipeline.save_freq": 0}).run_dir, often.run_dir)
    assert len(list((often.run_dir / "ckpt").iterdir())) == 3


def test_the_score_is_the_final_policys_and_not_the_best(train):
    result = train(overrides={"pipeline.eval_freq": 1, "policy.learn.learning_rate": 0.3})
    scores = [line["score"] for line in metrics(result.run_dir)]
    assert result.score == scores[-1] < max(scores)


def test_a_log_line_holds_the_means_since_the_one_before(train):
    each = [line["loss"] for line in metrics(train("each", {"pipeline.log_freq": 1}).run_dir)]
    lines = metrics(train("some", {"hooks.counter": {}}).run_dir)
    assert [line["loss"] for line in lines] == pytest.approx([sum(each[i : i + 4]) / 4 for i in (0, 4, 8)])
    assert [line["count"] for line in lines] == [2.5, 6.5, 10.5]


def test_a_hook_can_end_the_run_which_is_still_scored_and_saved(train):
    stopped, short = (
        train("stopped", {"hooks.mishap": {"at": 5, "what": "stop"}}),
        train("short", train_iter=5),
    )
    assert (stopped.status, stopped.train_iter, stopped.reason, stopped.score) == (
        "finished",
        5,
        "enough",
        short.score,
    )
    assert metrics(stopped.run_dir) == metrics(short.run_dir)
    assert same_weights(stopped.run_dir, short.run_dir)


def test_a_diverging_run_fails_and_keeps_its_last_good_checkpoint(cli, toy_file):
    outcome = cli(
        "-m", "serial_pipeline", "-c", toy_file, "--run-dir", "run", "-o", "hooks.mishap={at: 9, what: nan}"
    )
    assert outcome.exit_code == 1
    assert "The loss became nan at iteration 10" in outcome.stderr
    assert (stored_result(Path("run"))["status"], stored_result(Path("run"))["score"]) == ("failed", None)
    assert [path.name for path in Path("run/ckpt").iterdir()] == ["iter_000000006"]


def test_init_from_starts_at_the_earlier_score_and_remembers_its_tasks(train):
    first = train("first")
    second = train("second", {"policy.init_from": first.run_dir})
    assert second.initial_score == first.score
    moved = train("moved", {"policy.init_from": first.run_dir, "env.test_tasks": [0]})
    assert (second.scored_on, moved.scored_on) == ("held-out tasks", "seen tasks")
    with pytest.raises(dingen.UserError, match=r"does not fit.*policy\.model\.width was 16 and is now 8"):
        train("narrow", {"policy.init_from": first.run_dir, "policy.model.width": 8})


CHANGES = {
    "context_length": 2,
    "use_prompt": False,
    "use_returns": False,
    "prompt_length": 1,
    "prompt_segments": 2,
    "prompt_start": "tail",
    "prompt_columns": [0],
    "windows_per_prompt": 2,
    "lookahead": 1,
    "lookahead_weight": 9,
    "use_timesteps": False,
    "ignore_columns": [1],
    "return_noise": 0.5,
    "observation_scale": 0.5,
    "head": "squared_error",
    "mixture_components": 2,
    "mixture_min_std": 0.5,
    "return_scale": 0.1,
    "target_return": -50,
    "model.width": 8,
    "model.layers": 1,
    "model.heads": 2,
    "model.mlp_ratio": 1,
    "model.activation": "gelu",
    "model.dropout": 0.3,
    "learn.batch_size": 5,
    "learn.learning_rate": 0.1,
    "learn.schedule": "linear",
    "learn.warmup_iter": 5,
    "learn.weight_decay": 0.5,
    "learn.max_grad_norm": 0.01,
    "learn.ema_decay": 0.5,
    "use_rewards": False,
    "prompt_dropout": 0.6,
    "any_prompt_share": 0.9,
    "return_margin": 0,
}


@pytest.mark.slow
def test_every_option_of_prompt_dt_has_an_effect(train, monkeypatch):
    monkeypatch.setattr("dingen.modes.serial.write_report", lambda *_: None)
    tested_elsewhere = {
        "type",
        "import_names",
        "init_from",
        "model.type",
        "model.import_names",
        "learn.micro_batch_size",
        "learn.cpu_micro_batch_size",
        "learn.ema_warmup_iter",
        "hide_task_marks",
    }
    keys = {setting.key for setting in settings(dingen.POLICY_REGISTRY.get("prompt_dt").Config)}
    tested_elsewhere |= {key for key in keys if key.startswith("image_encoder")}
    assert keys - tested_elsewhere == CHANGES.keys()
    base = {"policy.head": "mixture", "policy.lookahead": 2, "policy.learn.warmup_iter": 0}
    usual = train("usual", base).score
    scores = {key: train(key, base | {f"policy.{key}": value}).score for key, value in CHANGES.items()}
    assert [key for key, score in scores.items() if score == usual] == []


@pytest.mark.parametrize(("gpus", "expected"), [(0, "cpu"), (2, "cuda:0")])
def test_auto_takes_cuda_when_there_is_one(monkeypatch, gpus, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert choose_device("auto", "device") == torch.device(expected)
