"""Finding components: the built-in ones, installed plugins, and modules named in a config."""

import importlib
import logging
import sys
from collections.abc import Iterable
from importlib.metadata import entry_points
from pathlib import Path

from dingen.errors import UserError

ENTRY_POINT_GROUP = "dingen.plugins"

_log = logging.getLogger(__name__)
_loaded = False
# A child process imports these again, to register what this one has.
imported_by_name: dict[str, None] = {}


def load_plugins() -> None:
    """Import the built-in declarations and every installed plugin, once."""
    global _loaded
    if _loaded:
        return
    _loaded = True
    importlib.import_module("dingen.registry.builtins")
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        try:
            importlib.import_module(entry.module)
        except (Exception, SystemExit) as error:
            _log.warning(
                "The plugin '%s' (%s) failed to load and is skipped: %s: %s",
                entry.name,
                entry.module,
                type(error).__name__,
                error,
            )


def import_modules(names: Iterable[str], key: str) -> None:
    """Import the modules listed under `key`, looking in the working folder too."""
    for name in names:
        search_also(Path.cwd())
        try:
            importlib.import_module(name)
        except UserError:
            raise
        except Exception as error:
            raise UserError(
                f"{key}: cannot import '{name}' ({type(error).__name__}: {error}). Name a working "
                "module that is installed, beside the config file, or in the working folder."
            ) from error
        imported_by_name[name] = None


def search_also(folder: Path) -> None:
    """Let imports find modules in `folder`, after the installed ones."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()
