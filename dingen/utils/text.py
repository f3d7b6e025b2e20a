"""Showing users' text, so that it stays text wherever it goes."""

import re
import unicodedata
from collections.abc import Sequence

_MOST_LISTED = 5
_MATH_SYMBOLS = {
    "±": "pm",
    "\u00d7": "times",
    "·": "cdot",
    "≤": "leq",
    "≥": "geq",
    "≠": "neq",
    "≈": "approx",
    "∞": "infty",
    "→": "to",
}
_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a row, these would be read as part of the line break before it.
    "[": "{[}",
    "*": "{*}",
    '"': r"\texttt{\char34}",
    **{symbol: f"$\\{name}$" for symbol, name in _MATH_SYMBOLS.items()},
    **{
        letter: f"\\{name}{{}}"
        for letter, name in zip("ßæÆøØłŁ", ["ss", "ae", "AE", "o", "O", "l", "L"], strict=True)
    },
    **{"\u2013": "--", "\u2014": "---", "\u2212": "$-$", "°": r"$^\circ$", "²": "$^2$", "³": "$^3$"},
}
_COMBINING = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"
_LATEX_ACCENTS = dict(zip(_COMBINING, "`'^~=u.\"rHvc", strict=True))
_GREEK_CAPITALS = "gamma", "delta", "theta", "lambda", "xi", "pi", "sigma", "upsilon", "phi", "psi", "omega"


def listed(names: Sequence[str], most: int = _MOST_LISTED) -> str:
    """Join the first few names, and count the rest."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def printable(text: str) -> str:
    """Spell out line breaks and control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def for_spreadsheet(text: str) -> str:
    """Put an apostrophe before what a spreadsheet would take for a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def for_markdown(text: str) -> str:
    """Escape whatever Markdown or the HTML in it would act on. An underscore within a word is harmless."""
    text = re.sub(r"[\\`*\[\]|~$!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", printable(text))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def for_latex(text: str) -> str:
    """Escape whatever LaTeX would act on, and spell all else in ASCII that needs no package."""
    return "".join(map(_latex_character, printable(unicodedata.normalize("NFC", text))))


def _latex_character(character: str) -> str:
    if character in _LATEX or character.isascii():
        return _LATEX.get(character, character)
    base, *marks = list(unicodedata.normalize("NFKD", character))
    if base.isascii() and len(marks) == 1 and marks[0] in _LATEX_ACCENTS:
        return f"\\{_LATEX_ACCENTS[marks[0]]}{{{base}}}"
    greek = re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", unicodedata.name(base, ""))
    if greek and not marks:
        name = greek[2].lower().replace("lamda", "lambda")
        if greek[1] == "SMALL" and name != "omicron":
            return f"$\\{name}$"
        if name in _GREEK_CAPITALS:
            return f"$\\{name.title()}$"
    return f"{{[}}U+{ord(character):04X}]"
