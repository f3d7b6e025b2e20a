"""Runs the code on each page of the docs, in order, in an empty folder.

A Python or YAML block whose first line is a comment with a file's name is saved as that file. Other
Python blocks are executed, and so is each `dingen` line of a bash block. Blocks marked `console`
show full-length runs: their commands are checked up to the point where work would start.
"""

import re
import shlex
from pathlib import Path

import pytest

from dingen import Result
from dingen.modes.benchmark import Benchmark, Outcome

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|yaml|bash|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, cli, monkeypatch):
    Path("entry").symlink_to(ROOT / "entry")
    for language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if named := re.match(r"# (\w+\.(?:py|yaml))\n", code):
            Path(named[1]).write_text(code)
        elif language == "python":
            exec(code, {})
        for line in code.splitlines() if language in ("bash", "console") else ():
            words = shlex.split(line.removeprefix("$ "), comments=True)
            if words[:1] in (["dingen"], [".venv/bin/dingen"]):
                with monkeypatch.context() as patch:
                    if language == "console":
                        patch.setattr("dingen.cli.modes.run_job", lambda job: Result(Path(), "finished", 0))
                        patch.setattr("dingen.cluster.launcher.run_ranks", lambda *_: 0)
                        patch.setattr("dingen.cli.data.show_info", lambda **_: None)
                        patch.setattr(Benchmark, "run", lambda self: Outcome(self.root, None, [], 0))
                    outcome = cli(*words[1:])
                assert outcome.exit_code == 0, f"{line}\n{outcome.output}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
