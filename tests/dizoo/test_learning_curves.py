"""entry/learning_curves.py."""

import runpy
from pathlib import Path

from click.testing import CliRunner

import dingen
from tests.support.online import counting_config


def test_it_tables_the_seeds_scores_and_refuses_a_folder_with_no_run(repository):
    for seed in (0, 1):
        dingen.serial_pipeline(counting_config(), seed, run_dir=f"runs/seed{seed}")
    main = runpy.run_path(str(repository / "entry" / "learning_curves.py"))["main"]
    outcome = CliRunner().invoke(main, ["$a^$=runs", "--out", "curves.png"], catch_exceptions=False)
    assert ("$a^$, 2 seeds" in outcome.output, outcome.output.count("15.00 ± 0")) == (True, 2)
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")
    assert "holds no finished online run" in CliRunner().invoke(main, ["a=none", "--out", "x.png"]).output
