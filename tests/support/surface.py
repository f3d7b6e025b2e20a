"""The public surface as lines of text. `python -m tests.support.surface` rewrites the list."""

import inspect
import re
from pathlib import Path

import click

import dingen
from dingen.cli.main import main
from dingen.config.schema import RunConfig
from dingen.policies.generative.grpo import GRPO
from dingen.policies.generative.image_policy import ImagePolicy
from dingen.registry import REGISTRIES
from entry.config_reference import keys_of, own_names

ROOT = Path(__file__).parents[2]
LIST = ROOT / "tests" / "surface.txt"


def documented():
    """Map each name in the tables of docs/api.md to its members."""
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8").partition("## Python")[2]
    rows = (
        [re.findall(r"`(\w+)`", cell) for cell in row] for row in re.findall(r"^\|(.*)\|(.*)\|$", text, re.M)
    )
    return {name: members for names, members in rows for name in names}, text.strip().splitlines()[-1]


def _arguments(function):
    """Names, order and which are optional. Types and the values of defaults are left out."""
    plain = (
        own.replace(annotation=own.empty, default=own.empty if own.default is own.empty else ...)
        for own in inspect.signature(function).parameters.values()
    )
    return str(inspect.Signature(list(plain))).replace("Ellipsis", "...")


def _member(owner, name):
    if inspect.isfunction(found := getattr(owner, name, None)) or inspect.ismethod(found):
        return name + _arguments(found)
    sources = "".join(
        inspect.getsource(base) for base in owner.__mro__ if base.__module__.startswith("dingen")
    )
    assert hasattr(owner, name) or re.search(rf"(self\.|^    ){name}(:| =)", sources, re.M), (owner, name)
    return name


def _python():
    names, of_private_constructors = documented()
    for name, members in names.items():
        entry = getattr(dingen, name)
        is_built = (
            inspect.isclass(entry)
            and name not in ("Batch", "Sampler")
            and not issubclass(entry, (Exception, dingen.Section))
        )
        is_called = inspect.isfunction(entry) or (is_built and f"`{name}`" not in of_private_constructors)
        yield f"python {name}{_arguments(entry) if is_called else ''}"
        yield from (f"python {name}.{_member(entry, member)}" for member in members)
    yield from (f"python policy.{_member(*own)}" for own in ((GRPO, "answer"), (ImagePolicy, "sample")))


def _commands(command, path):
    yield f"command {path}"
    for parameter in command.params:
        if not getattr(parameter, "hidden", False):
            yield from (f"command {path} {flag}" for flag in parameter.opts)
    for name, own in command.commands.items() if isinstance(command, click.Group) else ():
        yield from _commands(own, f"{path} {name}")


def _configs():
    yield f"config: {' '.join(own.key for own in keys_of(RunConfig))}"
    for kind, registry in REGISTRIES.items():
        for name in own_names(registry):
            keys = () if kind in ("config", "format") else keys_of(registry.get(name).Config)
            yield " ".join([f"{kind} {name}:", *sorted(own.key for own in keys)])


def surface():
    return sorted({*_python(), *_commands(main, "dingen"), *_configs()})


if __name__ == "__main__":
    LIST.write_text("\n".join(surface()) + "\n")
