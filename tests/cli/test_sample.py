import shutil
from pathlib import Path

import pytest
from PIL import Image

import dingen
from tests.support.images import image_config, tiny_t5


def test_it_draws_without_the_dataset_and_replaces_nothing(cli):
    dingen.serial_pipeline(image_config(), run_dir="run")
    shutil.rmtree("bars")
    assert cli("sample", "run", "--out", "out", "-n", 1).exit_code == 0
    for words in ([], ["-s", 1], ["--guidance", 5], ["--steps", 2]):
        assert cli("sample", "run", "--prompt", "tall", "--out", "out", "-n", 1, *words).exit_code == 0
    drawn = [Image.open(f"out/tall-00{number}.png").tobytes() for number in range(5)]
    assert (drawn[0] == drawn[1], len(set(drawn)), len(drawn[0])) == (True, 4, 64)
    assert Path("out/wide-000.png").exists() and len(list(Path("out").glob("grid*.png"))) == 5


def test_a_prompt_never_becomes_a_path(cli):
    dingen.serial_pipeline(image_config(embedder={"type": "t5", "name": tiny_t5()}), run_dir="run")
    assert (
        cli("sample", "run", "--prompt", "../a tall/bar", "--prompt", "?", "--out", "out", "-n", 1).exit_code
        == 0
    )
    assert sorted(own.name for own in Path("out").iterdir()) == [
        "a_tall_bar-000.png",
        "grid.png",
        "sample-000.png",
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "--prompt", "tal", "--out", "out"], "Did you mean 'tall'"),
        (["run", "--out", "run/config.json"], "Cannot write to"),
        (["acts", "--out", "out"], "draws no images"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(words, message, cli, train):
    train("acts") if "acts" in words else dingen.serial_pipeline(image_config(), run_dir="run")
    outcome = cli("sample", *words)
    assert (outcome.exit_code, message in outcome.output, Path("out").exists()) == (2, True, False)
