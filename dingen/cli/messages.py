"""Turning the library's logs and errors into lines on standard error, and an exit status."""

import logging
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import click

from dingen.errors import Interrupted, ReportedError, TrainingError, UserError
from dingen.registry.blame import blame
from dingen.utils.limits import memory_explained
from dingen.utils.system.signals import SIGNALLED

_USER_ERROR = 2
_FAILED = 1


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        click.echo(prefix + record.getMessage(), err=True)


@contextmanager
def notices() -> Iterator[None]:
    """Print what dingen logs."""
    logger, handler = logging.getLogger("dingen"), _NoticeHandler()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


@contextmanager
def errors_as_messages(debug: bool) -> Iterator[None]:
    """Exit with one message, and with `debug` the traceback before it."""
    try:
        with memory_explained():
            yield
    except BrokenPipeError:
        raise  # click ends quietly when the reader of its output has gone.
    except (UserError, TrainingError, OSError, KeyboardInterrupt) as error:
        if debug:
            traceback.print_exc()
        if isinstance(error, KeyboardInterrupt):
            # Of several ranks, only the first has something to say.
            if str(error) or not isinstance(error, Interrupted):
                click.echo(str(error) or "Stopped.", err=True)
            sys.exit(SIGNALLED + (error.signal_number if isinstance(error, Interrupted) else signal.SIGINT))
        if isinstance(error, ReportedError):
            sys.exit(_USER_ERROR if isinstance(error.__cause__, UserError) else _FAILED)
        click.echo(f"Error: {error}", err=True)
        sys.exit(_USER_ERROR if isinstance(error, UserError) else _FAILED)
    except Exception as error:
        # A bug in dingen itself keeps its traceback, which a report of it needs.
        if debug or (message := blame(error)) is None:
            raise
        click.echo(f"Error: {message} Correct that code; --debug shows the calls that led there.", err=True)
        sys.exit(_FAILED)
