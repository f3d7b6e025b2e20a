"""Telling where in a plugin's code an error came up, so that it can be said in one message."""

import traceback

from dingen.registry import REGISTRIES
from dingen.registry.plugins import imported_by_name

_OWN_PACKAGES = {"dingen", "dizoo"}


def blame(error: BaseException) -> str | None:
    """Describe the error by the last line of a plugin or a config file that it passed through, if any."""
    packages = {registry.package_of(name) for registry in REGISTRIES.values() for name in registry.names()}
    packages = (packages | {name.partition(".")[0] for name in imported_by_name}) - _OWN_PACKAGES
    places = [
        f"{frame.f_code.co_filename}, line {line}, in {frame.f_code.co_name}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if str(frame.f_globals.get("__name__")).partition(".")[0] in packages
    ]
    if not places:
        return None
    cause = f"{places[-1]}: {type(error).__name__}: {str(error).strip()}".rstrip(":. ")
    return " ".join([f"{cause}.", *getattr(error, "__notes__", ())])
