"""The three ways in: an installed package, `import_names`, and the config file itself."""

import shutil
from pathlib import Path

import pytest

import dingen
from tests.support.files import metrics, stored_result

POLICY = """
from pathlib import Path
import torch
import dingen

Path("was_imported").touch()

@dingen.POLICY_REGISTRY.register("mine")
class Mine(dingen.Policy):
    def __init__(self, config, spec):
        super().__init__(config, spec)
        self.linear = torch.nn.Linear(spec.observation_size, spec.action_size)

    def loss(self, batch):
        return dingen.Loss.mean((self.decide(batch["observations"]) - batch["actions"]).square())

    def decide(self, observations):
        return self.linear(observations)
"""
CONFIG = """
main_config = dict(pipeline=dict(train_iter=3), dataset=dict(episodes_per_task=1))
create_config = dict(env=dict(type="toy", import_names=["tests.support.toy"]), policy=dict(type="mine"{}))
"""


@pytest.mark.slow
def test_the_example_package_installs_and_learns(python, repository, tmp_path):
    source = shutil.copytree(repository / "examples" / "plugin", tmp_path / "source")
    options = ["--no-index", "--no-deps", "--no-build-isolation", "--target", "site"]
    installed = python("-m", "pip", "install", *options, source)
    assert installed.returncode == 0, installed.stderr
    shutil.rmtree(source)
    site = [tmp_path / "site"]
    listed = python("-m", "dingen", "-q", "policy", path=site).stdout.splitlines()
    assert ["goal_bc", "dingen_slider"] in [line.split()[:2] for line in listed]
    trained = python(
        "-m", "dingen", "-m", "serial_pipeline", "-c", "slider_goal_bc", "--run-dir", "run", path=site
    )
    assert trained.returncode == 0, trained.stderr
    result = stored_result(Path("run"))
    assert result["initial_score"] < 0.3
    assert result["score"] >= 0.9
    assert result["train_iter"] < 1500
    assert "loss fell below" in result["reason"]
    assert metrics(Path("run"))[-1]["weight_norm"] > 0
    assert (
        f"{result['score']:.2f}" in python("-m", "dingen", "-m", "eval", "--run-dir", "run", path=site).stdout
    )


def test_a_broken_plugin_costs_only_a_warning(python, tmp_path):
    info = tmp_path / "site" / "broken-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: broken\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[dingen.plugins]\nbroken = broken_plugin\n")
    (info.parent / "broken_plugin.py").write_text("raise RuntimeError('no luck')\n")
    outcome = python("-m", "dingen", "-q", "env", path=[info.parent])
    assert outcome.returncode == 0
    assert "cheetah_vel" in outcome.stdout
    assert "Warning: The plugin 'broken' (broken_plugin)" in outcome.stderr
    assert "no luck" in outcome.stderr


def test_a_component_in_the_config_file(cli):
    Path("config.py").write_text(POLICY + CONFIG.format(""))
    assert "mine" in cli("-q", "policy", "-c", "config.py").stdout
    assert dingen.serial_pipeline("config.py").status == "finished"


@pytest.mark.slow
def test_import_names_finds_a_module_beside_the_config_but_a_checkpoint_never_imports_it(python):
    Path("project").mkdir()
    Path("project/my_policy.py").write_text(POLICY)
    Path("project/config.py").write_text(CONFIG.format(", import_names=['my_policy']"))
    assert (
        python(
            "-m", "dingen", "-m", "serial_pipeline", "-c", "project/config.py", "--run-dir", "run"
        ).returncode
        == 0
    )
    Path("was_imported").unlink()
    importable = [Path("project").resolve()]

    refused = python("-m", "dingen", "-m", "eval", "--run-dir", "run", path=importable)
    assert refused.returncode == 2
    assert "give that config again with -c" in refused.stderr
    refused = python("-c", "import dingen; dingen.load_policy('run')", path=importable)
    assert "give that config again" in refused.stderr
    assert not Path("was_imported").exists()

    loaded = python(
        "-c", "import dingen; print(dingen.load_policy('run', 'project/config.py').act([0, 0]).shape)"
    )
    assert loaded.stdout.strip() == "(1,)"


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("Mine(dingen.Policy)", "Mine(torch.nn.Module)", "must subclass"),
        (
            "    def __init__",
            "    class Config(dingen.Section): ...\n    def __init__",
            "the Config of 'mine'",
        ),
        ("dingen.Loss.mean(", "torch.mean(", "Return dingen.Loss.mean"),
        ("def decide", "def choose", "decide"),
        ('.register("mine")', ".register", "needs a name"),
    ],
)
def test_a_malformed_component_is_explained(cli, old, new, words):
    Path("config.py").write_text(POLICY.replace(old, new) + CONFIG.format(""))
    outcome = cli("-m", "serial_pipeline", "-c", "config.py")
    assert outcome.exit_code == 2
    assert words in outcome.stderr
