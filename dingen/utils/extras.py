"""Importing what only an extra installs."""

import importlib
from typing import Any

from dingen.errors import UserError


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Return the module, or raise UserError with the line that installs it. `purpose` begins the message."""
    try:
        return importlib.import_module(module)
    except Exception as error:
        raise UserError(
            f"{purpose} needs {module.partition('.')[0]}, which does not import ({error}). "
            f"Run: pip install 'dingen[{extra}]'"
        ) from error
