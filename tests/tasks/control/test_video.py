"""`evaluator.video`. Most tests draw in this process, since a child takes seconds to start."""

import base64
import io
import json
import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageSequence

import dingen
from dingen.config.validate import validate_section
from dingen.envs.filming import _pace, film
from dingen.tasks.control import video
from dingen.tasks.episodes.generate import behaviour_rollouts
from tests.support.drawn import Drawn, cell_of
from tests.support.files import stored_result
from tests.support.toy import toy_config

VIDEO = {"env.type": "drawn", "evaluator.video": True}


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(video, "_filmed_apart", lambda family, takes, backend: video._filmed(family, takes))


def frames_of(gif):
    """Return each frame's pixels and milliseconds."""
    image = Image.open(io.BytesIO(gif))
    return [
        (np.asarray(frame.convert("RGB")), frame.info["duration"]) for frame in ImageSequence.Iterator(image)
    ]


def red_cell(pixels):
    return int(pixels[5, 5::10, 0].argmax())


def test_a_clip_follows_the_episode_step_by_step():
    family = Drawn(Drawn.Config(type="drawn"))
    (played,) = behaviour_rollouts(family, "medium", [9], 1)
    frames = frames_of(film(family, [played]))
    positions = [*played.episode.observations[:, 0], played.episode.final_observation[0]]
    assert [red_cell(pixels) for pixels, _ in frames] == list(map(cell_of, positions))
    assert [duration for _, duration in frames] == [100] * 12 + [800]
    with pytest.raises(dingen.UserError, match="another way at step 0"):
        film(family, [replace(played, seed=played.seed + 1)])


@pytest.mark.parametrize(
    ("steps", "fps", "pace"),
    [(60, 10, (1, 100)), (600, 20, (3, 150)), (100, 125, (5, 40)), (2000, 4, (10, 200))],
)
def test_long_or_fast_episodes_skip_frames(steps, fps, pace):
    assert _pace(steps, fps) == pace


def test_each_held_out_task_gets_a_clip_in_the_folder_and_the_report_and_no_score_changes(train):
    plain, filmed = train("plain", {"env.type": "drawn"}), train(overrides=VIDEO)
    assert (filmed.per_task, filmed.table) == (plain.per_task, plain.table)
    assert not (plain.run_dir / "video").exists()
    paths = sorted((filmed.run_dir / "video").iterdir())
    assert [path.name for path in paths] == ["task_2.gif", "task_7.gif"]
    shown = re.findall(r'image/gif;base64,([^"]+)', (filmed.run_dir / "report.html").read_text())
    assert list(map(base64.b64decode, shown)) == [path.read_bytes() for path in paths]


def test_a_later_evaluation_shows_the_whole_trial_and_keeps_the_runs_clips(train, cli, in_process):
    folder = train(overrides=VIDEO).run_dir
    own = (folder / "video" / "task_7.gif").read_bytes()
    trial = "evaluator={type: adaptation, episodes: 4, trials_per_task: 2, video: true}"
    assert cli("-m", "eval", "--run-dir", folder, "-o", trial).exit_code == 0
    durations = [duration for _, duration in frames_of((folder / "video/eval_1/task_7.gif").read_bytes())]
    assert durations == ([100] * 12 + [800]) * 4
    assert (folder / "video" / "task_7.gif").read_bytes() == own
    assert (folder / "report.html").read_text().count("image/gif") == 4


def test_a_fine_tuned_copy_and_a_bare_checkpoint_are_filmed_too(train, cli, in_process):
    folder = train(overrides=VIDEO | {"evaluator.type": "finetune", "evaluator.steps": 1}).run_dir
    assert len(list(folder.glob("video/*.gif"))) == 2
    start = f"policy.init_from={max(folder.glob('ckpt/iter_*'))}"
    assert cli("-m", "eval", "-c", folder / "config.json", "-o", start).exit_code == 0
    assert len(list(Path("runs").glob("*/video/*.gif"))) == 2


def test_training_on_drops_the_clips_of_the_earlier_weights(train, in_process):
    train(overrides=VIDEO)
    folder = train(overrides=VIDEO | {"evaluator.video": False}, resume=True, train_iter=14).run_dir
    assert not list(folder.glob("video/*"))


def test_a_renderer_that_aborts_costs_only_the_clips(train, caplog, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "glfw")
    result = train(overrides=VIDEO | {"env.fault": "abort"})
    assert stored_result(result.run_dir)["status"] == "finished"
    for text in (caplog.text, (result.run_dir / "report.html").read_text()):
        assert re.search("ended by SIGABRT.*apt-get install libosmesa6.*MUJOCO_GL is glfw", text)


def test_the_next_backend_takes_over_where_one_fails(train, monkeypatch):
    asked = []

    def one_clip_then_failure(family, takes, backend):
        asked.append((backend, len(takes)))
        yield backend.encode()
        yield from [video._Failure("No context.", is_of_opengl=True)] * (len(takes) > 1)

    monkeypatch.setattr(video, "_backends", lambda: ["egl", "osmesa", "glfw"])
    monkeypatch.setattr(video, "_filmed_apart", one_clip_then_failure)
    folder = train(overrides=VIDEO).run_dir
    assert asked == [("egl", 2), ("osmesa", 1)]
    assert [path.read_bytes() for path in sorted(folder.glob("video/*"))] == [b"egl", b"osmesa"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("unseeded", "another way at step 0.*self.np_random"),
        ("nothing", "gave NoneType. Return an RGB array"),
        ("raise", r"ZeroDivisionError.*drawn.py, line"),
    ],
)
def test_an_envs_own_fault_is_named_and_the_run_finishes(fault, words, train, caplog, in_process):
    result = train(overrides=VIDEO | {"env.fault": fault})
    assert (result.status, list(result.run_dir.glob("video/*.gif"))) == ("finished", [])
    assert re.search(words, caplog.text) and "OpenGL" not in caplog.text


def test_an_env_that_cannot_render_is_refused_before_training(cli, toy_file):
    outcome = cli("-m", "serial_pipeline", "-c", toy_file, "-o", "evaluator.video=true")
    assert (outcome.exit_code, "ToyEnv has no `render`" in outcome.stderr, Path("runs").exists()) == (
        2,
        True,
        False,
    )


def test_the_point_robot_is_drawn_beside_its_goal():
    env = dingen.ENV_REGISTRY.build(validate_section("env", {"type": "point_robot"})).make_env((-0.65, 0.0))
    env.reset()
    for _ in range(5):
        env.step(np.array([0.0, 0.1]))
    red, green, blue = env.render().astype(int).transpose(2, 0, 1)
    # 280 pixels span -1.3 to 1.3, and y points up.
    assert np.argwhere(green > blue + 60).mean(0) == pytest.approx([139.5, 69.5], abs=1)
    assert np.argwhere(blue > red + 150).min(0)[0] == pytest.approx(140 - 0.5 * 140 / 1.3 - 6, abs=1.5)


@pytest.mark.slow
@pytest.mark.parametrize("has_egl", [True, False])
def test_mujoco_is_filmed_or_else_says_what_to_install(has_egl, monkeypatch, caplog):
    if not has_egl:
        monkeypatch.setenv("__EGL_VENDOR_LIBRARY_FILENAMES", os.devnull)
        monkeypatch.setenv("MUJOCO_GL", "egl")
    overrides = {"dataset.episodes_per_task": 1, "evaluator": {"episodes_per_task": 1, "video": True}}
    result = dingen.serial_pipeline(
        "hopper_bc", overrides=overrides | {"env.episode_length": 20}, train_iter=2
    )
    if (clip := result.run_dir / "video" / "task_0.gif").exists():
        assert has_egl and frames_of(clip.read_bytes())[0][0][:280].std() > 10
    else:
        assert "apt-get install libosmesa6" in caplog.text


@pytest.mark.slow
def test_rank_0_alone_draws_the_tasks_of_every_rank(python):
    config = toy_config() | {"env": {"type": "drawn", "import_names": ["tests.support.drawn"]}}
    Path("config.json").write_text(json.dumps(config))
    words = "-m", "distributed_pipeline", "--nproc", 2, "-c", "config.json", "--run-dir", "run"
    outcome = python("-m", "dingen", *words, "-o", "evaluator.video=true")
    assert (outcome.returncode, outcome.stderr.count("Drawing a clip")) == (0, 1), outcome.stderr
    assert sorted(path.name for path in Path("run/video").iterdir()) == ["task_2.gif", "task_7.gif"]
