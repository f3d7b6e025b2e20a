import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

pytestmark = pytest.mark.draws


class Page(HTMLParser):
    def __init__(self, run_dir):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed((run_dir / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_the_report_has_its_tables_and_charts_and_needs_no_network(train):
    result = train()
    page = Page(result.run_dir)
    images = {attrs["alt"]: attrs["src"] for tag, attrs in page.tags if tag == "img"}
    assert {
        "loss",
        "Score on held-out tasks",
        "Return by task",
        "Achieved against target position",
    } <= images.keys()
    for source in images.values():
        assert ElementTree.fromstring(
            base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"))
        ).tag.endswith("svg")
    assert not [tag for tag, attrs in page.tags if tag in ("script", "link") or "href" in attrs]
    assert all(f"{score:.2f}" in page.text for score in (result.score, *result.per_task.values()))


def test_a_users_text_stays_text(train):
    name = '<script>alert("x")</script> & $\\nope$ 日本'
    page = Page(train(overrides={"exp_name": name}).run_dir)
    assert name in page.text
    assert "script" not in [tag for tag, _ in page.tags]


def test_an_interrupted_run_has_a_report_with_no_score(train, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(overrides={"hooks.mishap.at": 5})
    assert "Interrupted, so there is no final score" in Page(tmp_path / "run").text
