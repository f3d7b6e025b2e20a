"""Writing a comparison in the format that a file's suffix names."""

from pathlib import Path

from dingen.errors import UserError, writing
from dingen.report.comparison import Comparison
from dingen.report.comparison_page import as_html
from dingen.report.tables import as_csv, as_latex, as_markdown, as_text
from dingen.utils.files import write_text

_WRITERS = {".html": as_html, ".csv": as_csv, ".md": as_markdown, ".tex": as_latex, ".txt": as_text}


def check_suffix(path: Path) -> None:
    """Raise UserError unless a comparison can be written to a file of this name."""
    if path.suffix.lower() not in _WRITERS:
        raise UserError(f"--out {path} names no format. End it in one of {', '.join(_WRITERS)}.")


def write_comparison(comparison: Comparison, path: Path) -> None:
    """Write or replace the file in one step."""
    text = _WRITERS[path.suffix.lower()](comparison)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, text)
