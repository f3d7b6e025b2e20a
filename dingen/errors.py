"""The errors that dingen raises on purpose, and help with wording them."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake in a config, a file or a command. The message names the cause and the fix."""


class TrainingError(Exception):
    """A run that cannot go on although its input was valid, as when the loss diverges."""


class ReportedError(TrainingError):
    """Stands for its cause on a rank that need not print it, since rank 0 does."""


class Interrupted(KeyboardInterrupt):
    """A run stopped by Ctrl-C, SIGTERM or SIGHUP, raised once its checkpoint is on disk."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def cause_of(error: OSError) -> str:
    """Return why an operation on a file failed. Libraries raise some such errors with no code."""
    return error.strerror or str(error).rstrip(".") or type(error).__name__


def reason_of(error: BaseException) -> str:
    """Return the first line of one of torch's errors, and NCCL's own reason, which comes last."""
    text = str(error).strip()
    first, of_nccl = text.partition("\n")[0], text.partition("Last error:")[2].strip().partition("\n")[0]
    return f"{first}: {of_nccl}" if of_nccl else first or type(error).__name__


@contextmanager
def writing(path: object, fix: str = "Choose another place.") -> Iterator[None]:
    """Turn a failure to write to a place that the user chose into a message."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write {path}: {cause_of(error)}. {fix}") from error


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """Return the choice that `word` is most likely a misspelling of, if any is close."""
    word, choices = word.strip().lower(), list(choices)
    matches = difflib.get_close_matches(word, choices, n=1, cutoff=0.7)
    matches += [choice for choice in choices if sorted(choice) == sorted(word)]
    matches += [choice for choice in choices if len(word) > 2 and choice.startswith(word)]
    return matches[0] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the nearest choice, or all of them when none is close."""
    choices = sorted(choices)
    match = nearest(word, choices)
    return f"Did you mean '{match}'?" if match else f"Choose from: {', '.join(choices) or '(none)'}."
