"""Names, tables and charts as a paper wants them."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import dingen
from dingen.report.names import plain_name, policy_name
from dingen.report.plots import as_figure
from dingen.report.runs import LABELS, differing_keys, find_runs, method_name
from dingen.tasks.base import Split
from dingen.tasks.episodes.charts import context_charts
from tests.support.logs import episodes, flat, write
from tests.support.runs import make_run
from tests.support.toy import marked_store, toy_family


@pytest.mark.parametrize(
    ("name", "env", "policy", "plain"),
    [
        ("point_robot_prompt_dt", "point_robot", "prompt_dt", "Prompt-DT"),
        ("point_robot_metadiffuser_paper", "point_robot", "metadiffuser", "MetaDiffuser (paper)"),
        ("point_robot_mt_bc_finetune", "point_robot", "prompt_dt", "Fine-tuned BC"),
        ("point_robot_mt_bc", "point_robot", "prompt_dt", "MT-BC"),
        ("hopper_td3bc", "gym_walker2d", "td3bc", "TD3+BC"),
        ("lbf_8x8_sable_memory", "lbf", "sable", "Sable (memory)"),
        ("room", "room", "belief", "Belief"),
        ("experiment", "toy", "belief", "Belief"),
        ("toy_goal_bc", "toy", "goal_bc", "Goal BC"),
        ("better_than_iql", "toy", "iql", "better_than_iql"),
    ],
)
def test_a_method_has_its_papers_name_unless_the_user_named_it(name, env, policy, plain):
    config = {"exp_name": name, "env": {"type": env}, "policy": {"type": policy}}
    assert plain_name(method_name(config), config) == plain


@pytest.mark.parametrize(("chosen", "shown"), [("bc", "BC"), ("hopper_bc", "BC"), ("mine", "mine")])
def test_a_name_chosen_in_a_grid_is_the_same_in_every_env(chosen, shown):
    for env in ("hopper", "walker"):
        make_run("hopper_bc", env, 0, 1.0, root=f"runs/{env}")
        Path("runs", env, LABELS).write_text(json.dumps({"method": chosen, "dataset": env, "seeds": []}))
    assert [run.method for run in find_runs(["runs"])] == [shown, shown]


def test_a_plugins_policy_is_named_by_its_docstring_and_is_not_run(monkeypatch):
    source = 'raise SystemExit\n@R.register("{}")\nclass A:\n    """{}"""\n'
    Path("unrun.py").write_text(
        source.format("hq", "Hyper-Q++: acts well.")
        + source.format("slow_dt", "Does one thing, which is: act.")
    )
    monkeypatch.syspath_prepend(".")
    for name in ("hq", "slow_dt"):
        dingen.POLICY_REGISTRY.declare(name, "unrun")
    assert (policy_name("hq"), policy_name("slow_dt")) == ("Hyper-Q++", "Slow DT")


def test_methods_by_datasets_come_first_with_the_best_in_bold(cli):
    for env, scores in {"a": {"bc": (-4, -6), "ours": (-1, -3)}, "b": {"bc": (8, 8), "ours": (2, 4)}}.items():
        for name, seeds in scores.items():
            for seed, score in enumerate(seeds):
                make_run(name, env, seed, float(score))
    assert cli("report", "runs", "--out", "out.md").exit_code == 0
    lines = [line.split("|")[1:-1] for line in Path("out.md").read_text(encoding="utf-8").splitlines()]
    assert [[cell.strip() for cell in lines[number]] for number in (2, 4, 5)] == [
        ["method", "a", "b"],
        ["BC", "-5.00 ± 1.41", "**8.00 ± 0.00**"],
        ["ours", "**-2.00 ± 1.41**", "3.00 ± 1.41"],
    ]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles_whatever_the_names(cli):
    for score, name in enumerate(("β=0.5", "a_b 5% & #1", "[x]^~\\{ 日\n\\bad")):
        for env in ("e_1 & 2%", "#é"):
            make_run(name, env, 0, -1.0 - score)
            make_run(name, env, 1, -2.0 - score)
    assert cli("report", "runs", "--out", "table.tex").exit_code == 0
    assert Path("table.tex").read_bytes().isascii()
    Path("paper.tex").write_text(r"\documentclass{article}\begin{document}\input{table}\end{document}")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    outcome = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert outcome.returncode == 0, outcome.stdout


@pytest.mark.parametrize(("returns", "floor"), [([-2.0, -9.0], -11.5), ([2.0, 9.0], 0), ([9.0, -9.0], -13)])
@pytest.mark.parametrize("style", ["bars", "rows"])
def test_the_better_return_has_the_longer_bar(returns, floor, style):
    band = [value - 1 for value in returns], [value + 1 for value in returns]
    series = {"label": "", "x": ["a", "b"], "y": returns, "style": style, "band": band}
    series |= {"seeds": [[value] for value in returns], "colour": [0, 1]} if style == "rows" else {}
    (axes,) = as_figure({"title": "", "x_label": "", "y_label": "", "series": [series]}).axes
    axis = style == "bars"
    assert [bar.get_bbox().get_points()[:, int(axis)].tolist() for bar in axes.patches] == [
        pytest.approx([floor, value]) for value in returns
    ]
    intervals = [line[:, int(axis)].tolist() for line in axes.collections[0].get_segments()]
    assert intervals == [[value - 1, value + 1] for value in returns]


class Knowing:
    def task_vectors(self, demonstrations, tasks, seeds):
        return torch.tensor([[task, task % 2] for task in tasks], dtype=torch.float32)


def test_task_vectors_are_coloured_by_the_parameter_or_else_by_task():
    family, split = toy_family(), Split((0, 9), (3,))
    training, held_out = context_charts(Knowing(), family, marked_store(), split)[0].series
    assert (training.shades, held_out.shades) == ([-1] * 4 + [1] * 4, pytest.approx([-1 / 3] * 4))
    family = toy_family()
    family.parameters = family.parameters[:, :0]
    (chart,) = context_charts(Knowing(), family, marked_store(), split)
    (chart,) = dingen.Evaluation(0, charts=[chart]).with_task_names({3: "left"}).charts
    assert [(series.label, series.colour) for series in chart.series] == [("", 1), ("", 2), ("left", 0)]


def test_a_report_on_logs_shows_the_tasks_names(monkeypatch):
    drawn = []
    monkeypatch.setattr("dingen.report.page.draw", lambda chart: drawn.append(chart) or b"")
    names = ["007", "1e3", "<b>wet", "dry", "icy"]
    write("log.csv", flat(episodes([2] * 10, [True] * 10)) | {"task": np.repeat(names, 4)})
    config = {"env": {"type": "logs"}, "dataset": {"path": "log.csv"}, "policy": {"type": "bc"}}
    for held_out, cells in ((names[:2], ["007", "1e3"]), (names[2:3], ["&lt;b&gt;wet"])):
        drawn.clear()
        result = dingen.serial_pipeline(config, overrides={"env.test_tasks": held_out}, train_iter=1)
        page = (result.run_dir / "report.html").read_text()
        assert all(f"<td>{cell}" in page for cell in cells)
        assert drawn[0]["series"][0]["x"] == held_out


@pytest.mark.parametrize(("value", "differing"), [(False, []), (True, ["policy.model.layer_norm"])])
def test_a_switch_that_an_older_run_lacks_tells_them_apart_only_if_it_is_on(value, differing):
    assert differing_keys([{"seed": 0}, {"seed": 0, "policy.model.layer_norm": value}]) == differing
