"""From a file, a zoo name or a pair of dicts to one nested dict, not yet validated."""

import hashlib
import importlib
import os
import re
import sys
import traceback
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from dingen.config.stored import is_stored, migrated
from dingen.config.text import check_extent, parse_document
from dingen.errors import UserError, nearest
from dingen.registry import CONFIG_REGISTRY
from dingen.registry.plugins import search_also
from dingen.utils.files import read_text

ConfigSource: TypeAlias = (
    str | os.PathLike[str] | Mapping[str, Any] | tuple[Mapping[str, Any], Mapping[str, Any]]
)
_SUFFIXES = (".py", ".yaml", ".yml", ".json")
# A child process runs these again, to register what this one has.
executed_files: dict[str, None] = {}


def load_config(source: ConfigSource) -> dict[str, Any]:
    """Return a fresh nested dict in which each section holds its own `type`."""
    if isinstance(source, Mapping):
        return _from_mapping(source, "the config")
    if isinstance(source, tuple | list) and len(source) == 2:
        return _join(source[0], source[1], "the config")
    if not isinstance(source, str | os.PathLike):
        raise UserError("A config is a path, a zoo name, a dict or (main_config, create_config).")
    name = os.fspath(source)
    path = Path(name).expanduser()
    if path.is_file():
        values = _from_file(path)
        values.setdefault("exp_name", path.stem)
        return values
    if name in CONFIG_REGISTRY.names():
        return {"exp_name": name, **_from_zoo(name)}
    raise UserError(_not_found(name, path))


def _not_found(name: str, path: Path) -> str:
    if (path / "__init__.py").exists() or (path / "pyproject.toml").exists():
        return (
            f"The config {name} is a package's folder. Install that package, and its config is known by name."
        )
    if path.is_dir():
        return f"The config {name} is a folder. Name a file in it, such as {path / 'config.json'}."
    siblings = [file.name for file in path.parent.glob("*") if file.suffix in _SUFFIXES]
    match = nearest(path.name, [*siblings, *CONFIG_REGISTRY.names()])
    fix = f"Did you mean '{match}'?" if match else "Check the path, or install the plugin that has it."
    return f"There is no config file or zoo config named '{name}'. {fix} `dingen -q config` lists the zoo."


def _from_zoo(name: str) -> dict[str, Any]:
    module = CONFIG_REGISTRY.module_of(name)
    try:
        imported = importlib.import_module(module)
    except (ImportError, SyntaxError) as error:
        raise UserError(
            f"The config '{name}' is in {module}, which failed to import ({error}). Reinstall its package."
        ) from error
    if name in (table := getattr(imported, "configs", {})):
        return _from_mapping(table[name][1], module)
    return _from_module(imported, module)


def _from_file(path: Path) -> dict[str, Any]:
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        raise UserError(f"The config {path} should end in one of {', '.join(_SUFFIXES)}. Rename it.")
    search_also(path.resolve().parent)
    text = read_text(path)
    if suffix == ".py":
        return _from_module(_execute(text, path), str(path))
    content = parse_document(text, str(path))
    if not isinstance(content, Mapping) or not content:
        raise UserError(f"{path} holds no settings. Write sections such as env and policy, or main_config.")
    return _from_mapping(content, str(path))


def _execute(text: str, path: Path) -> types.ModuleType:
    filename = str(path.resolve())
    # The name is the file's own, so reading a file again does not clash with what it registered.
    digest = hashlib.sha256(filename.encode()).hexdigest()[:8]
    module = types.ModuleType(re.sub(r"\W", "_", f"{path.stem}_{digest}"))
    module.__file__ = filename
    sys.modules[module.__name__] = module
    try:
        exec(compile(text, filename, "exec", dont_inherit=True), vars(module))
    except UserError:
        raise
    except Exception as error:
        if isinstance(error, SyntaxError) and error.filename == filename:
            line, problem = error.lineno, f"syntax error ({error.msg})"
        else:
            frames = [
                frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == filename
            ]
            line, problem = frames[-1].lineno if frames else 1, f"{type(error).__name__}: {error}"
        raise UserError(f"{path}, line {line}: {problem}. Correct that line.") from error
    executed_files[filename] = None
    return module


def _from_module(module: types.ModuleType, origin: str) -> dict[str, Any]:
    if not hasattr(module, "main_config"):
        raise UserError(f"{origin} does not define main_config. Add `main_config = EasyDict(...)` to it.")
    return _join(module.main_config, getattr(module, "create_config", {}), origin)


def _from_mapping(content: Mapping[str, Any], origin: str) -> dict[str, Any]:
    check_extent(content, origin)
    halves = ("main_config", "create_config")
    if not any(half in content for half in halves):
        values = plain(content)
        return migrated(values) if is_stored(values) else values
    if "main_config" not in content:
        raise UserError(f"{origin} has create_config but no main_config. Add main_config to it.")
    for key in content:
        if key not in halves:
            raise UserError(f"{origin} has '{key}' beside main_config. Move it in, or into create_config.")
    return _join(content["main_config"], content.get("create_config") or {}, origin)


def _join(main: Any, create: Any, origin: str) -> dict[str, Any]:
    for name, half in (("main_config", main), ("create_config", create)):
        check_extent(half, origin)
        if not isinstance(half, Mapping):
            raise UserError(f"{name} in {origin} is a {type(half).__name__}. Make it a dict or an EasyDict.")
    return _unite(plain(main), plain(create), origin, prefix="")


def _unite(main: dict[str, Any], create: dict[str, Any], origin: str, prefix: str) -> dict[str, Any]:
    for key, value in create.items():
        if main.get(key) is None:
            main[key] = value
        elif isinstance(value, dict) and isinstance(main[key], dict):
            _unite(main[key], value, origin, f"{prefix}{key}.")
        elif main[key] != value:
            raise UserError(
                f"{prefix}{key} is {main[key]!r} in main_config but {value!r} in create_config "
                f"of {origin}. Keep one."
            )
    return main


def plain(value: Any) -> Any:
    """Return a deep copy made of dicts, lists and scalars, with paths as text."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
