"""`dingen new`."""

import importlib.util
import keyword
import re
import shlex
from importlib.resources import files
from pathlib import Path
from string import Template

import click

from dingen.errors import UserError, writing
from dingen.registry import CONFIG_REGISTRY, POLICY_REGISTRY
from dingen.utils.files import new_folder

_FILES = (
    "README.md",
    "pyproject.toml",
    "$package/__init__.py",
    "$package/config.py",
    "$package/policy.py",
    "tests/test_policy.py",
)


def write_plugin(name: str) -> None:
    """Write the package, whole or not at all, and say what to do next."""
    folder = Path(name).expanduser()
    package = folder.name.lower().replace("-", "_")
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", package) or keyword.iskeyword(package):
        raise UserError(f"'{folder.name}' cannot name a Python package. Use a name such as my_policy.")
    if folder.exists():
        raise UserError(f"{folder} already exists. Choose another name.")
    taken = {*POLICY_REGISTRY.names(), *CONFIG_REGISTRY.names(), "tests"}
    if package in taken or importlib.util.find_spec(package):
        raise UserError(
            f"There is already a module, a policy or a config named '{package}'. Choose another name."
        )
    words = {
        "package": package,
        "project": package.replace("_", "-"),
        "Class": package.title().replace("_", ""),
    }
    with writing(folder), new_folder(folder) as partial:
        for relative in _FILES:
            template = files("dingen.cli") / "template" / f"{Path(relative).name}.txt"
            path = partial / Template(relative).substitute(words)
            path.parent.mkdir(exist_ok=True)
            path.write_text(Template(template.read_text("utf-8")).substitute(words), encoding="utf-8")
    click.echo(
        f"Wrote {folder}. The algorithm is in {package}/policy.py. Next:\n"
        f"  cd {shlex.quote(str(folder))}\n  pip install -e '.[test]'\n  pytest\n"
        f"  dingen -m serial_pipeline -c {package}"
    )
