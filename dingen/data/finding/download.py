"""Fetching a file so that it appears whole or not at all.

urllib3's retries end once the body has begun, and pooch and `torch.hub` start a broken transfer from its
first byte. A dataset has gigabytes, so this continues where it broke off.
"""

import logging
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import IO, Any

from dingen.errors import UserError
from dingen.utils.cache import cached_at
from dingen.utils.files import new_file
from dingen.utils.progress import progress_bar

ATTEMPTS = 4
FIRST_PAUSE_SECONDS = 1.0
_TIMEOUT_SECONDS = 30
_BLOCK = 1 << 20
_WORTH_RETRYING = HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS

_log = logging.getLogger(__name__)


class _TransferError(Exception):
    pass


def download(url: str, path: Path, is_sound: Callable[[Path], bool]) -> None:
    """Make sure that `path` holds a sound copy. An unsound one is replaced only once the new one is whole."""

    def write(path: Path) -> None:
        if path.exists():
            _log.warning("%s is cut off or damaged, and is downloaded again.", path)
        with new_file(path) as partial:
            with partial.open("wb") as file:
                _fetch_with_retries(url, file, path.name)
            if not is_sound(partial):
                raise _TransferError("the server sent something other than the dataset")

    # A sound copy needs no lock, and so its folder may be read-only.
    if path.is_file() and is_sound(path):
        return
    try:
        cached_at(
            path,
            "download",
            write,
            lambda path: is_sound(path) or None,
            "Free some room, or choose another folder.",
        )
    except _TransferError as error:
        state = f"{path} is cut off or damaged. " if path.exists() else ""
        fix = f"Download it by hand to {path}, or check the connection and run again."
        raise UserError(f"{state}Cannot download {url}: {error}. {fix}") from error


def _fetch_with_retries(url: str, file: IO[bytes], name: str) -> None:
    for attempt in range(1, ATTEMPTS + 1):
        try:
            return _fetch(url, file, name)
        except _TransferError as error:
            status = getattr(error.__cause__, "code", HTTPStatus.INTERNAL_SERVER_ERROR)
            if attempt == ATTEMPTS or (
                status < HTTPStatus.INTERNAL_SERVER_ERROR and status not in _WORTH_RETRYING
            ):
                raise
            _log.info("The download failed (%s). Trying again, %d of %d.", error, attempt + 1, ATTEMPTS)
            time.sleep(FIRST_PAUSE_SECONDS * 2 ** (attempt - 1))


def _fetch(url: str, file: IO[bytes], name: str) -> None:
    """Append what is still missing, or start afresh if the server cannot send a part."""
    headers = {"Range": f"bytes={file.tell()}-"} if file.tell() else {}
    response = _over_network(
        lambda: urllib.request.urlopen(urllib.request.Request(url, headers=headers), None, _TIMEOUT_SECONDS)
    )
    with response:
        if response.status != HTTPStatus.PARTIAL_CONTENT:
            file.seek(0)
            file.truncate()
        total = file.tell() + int(response.headers.get("Content-Length") or 0)
        with progress_bar(f"Downloading {name}", total, file.tell(), in_bytes=True) as bar:
            while block := _over_network(lambda: response.read(_BLOCK)):
                file.write(block)
                bar.update(len(block))
    if file.tell() < total:
        raise _TransferError(f"the connection closed after {file.tell():,} of {total:,} bytes")


def _over_network(call: Callable[[], Any]) -> Any:
    """Keep the network's errors apart from the disk's, which no retry would mend."""
    try:
        return call()
    except urllib.error.HTTPError as error:
        error.close()
        raise _TransferError(f"the server answered {error.code} {error.reason}") from error
    except (OSError, HTTPException, ValueError) as error:
        raise _TransferError(str(getattr(error, "reason", error))) from error
