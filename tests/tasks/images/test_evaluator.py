import base64
import io
import json
import re
from pathlib import Path

import pytest
import torch
from PIL import Image

import dingen
from dingen.tasks.images.evaluator import frechet_distance, pair_distances, psnr
from tests.support.images import image_config, tiny_encoder, tiny_rae, write_bars


def test_the_frechet_distance_of_worked_cases():
    cross = torch.tensor([[1.0, 0], [-1, 0], [0, 1], [0, -1]]) * 1.5**0.5
    assert frechet_distance(cross, cross) == pytest.approx(0, abs=1e-9)
    assert frechet_distance(cross, cross * torch.tensor([3, 1]) + torch.tensor([3, 4])) == pytest.approx(
        25 + 4
    )
    # Covariances diag(4, 1) and [[2, 1], [1, 1]]: the root's trace is sqrt(trace + 2 sqrt(determinant)).
    sheared = cross @ torch.tensor([[1.0, 0], [1, 1]])
    assert frechet_distance(cross * torch.tensor([2, 1]), sheared) == pytest.approx(5 + 3 - 2 * 13**0.5)


def test_psnr_and_diversity_of_worked_cases():
    images = torch.tensor([0.0, 0.1, 0.5, 0.8]).view(4, 1, 1, 1).expand(-1, 1, 2, 2)
    assert psnr(images[1:2], images[:1]).item() == pytest.approx(20)
    assert pair_distances(images, ["a", "a", "b", "b"]).tolist() == pytest.approx([0.1, 0.3])


def test_the_report_and_tensorboard_show_the_pictures_and_a_class_name_stays_text():
    write_bars().joinpath("tall").rename("bars/<b>&tall")
    overrides = {"evaluator.features": tiny_encoder("features")}
    run_dir = dingen.serial_pipeline(image_config(autoencoder=tiny_rae()), overrides=overrides).run_dir
    report, events = (run_dir / "report.html").read_text(), next((run_dir / "tb").iterdir()).read_bytes()
    pngs = [base64.b64decode(own) for own in re.findall(r'image/png;base64,([^"]+)', report)]
    assert [Image.open(io.BytesIO(png)).size for png in pngs] == [(582, 60), (4 * 58 + 2, 118)]
    assert all(png in events for png in pngs)
    assert "&lt;b&gt;&amp;tall" in report and "<b>&tall" not in report
    assert "Fréchet (features)" in report
    assert [row["images"] for row in json.loads((run_dir / "result.json").read_text())["table"]] == [
        "samples",
        "real",
        "reconstructions",
    ]


def test_a_fine_tuned_runs_report_shows_before_and_after_and_eval_gives_its_score(cli):
    start = dingen.serial_pipeline(image_config()).run_dir
    result = dingen.serial_pipeline(image_config(type="flow_grpo", init_from=start))
    assert re.search("Samples before training.*Samples after", (result.run_dir / "report.html").read_text())
    assert cli("-m", "eval", "--run-dir", result.run_dir).exit_code == 0
    assert json.loads(Path(result.run_dir, "eval.jsonl").read_text())["score"] == result.score
