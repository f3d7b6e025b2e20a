"""The names, flags and config keys that a release promises to keep."""

import dingen
from entry.config_reference import PAGE, page
from tests.support.surface import LIST, documented, surface


def test_the_docs_list_every_public_name_and_no_other():
    assert sorted(documented()[0]) == dingen.__all__


def test_the_surface_is_the_listed_one():
    """Only ever add to the list: see docs/contributing.md."""
    assert surface() == LIST.read_text().splitlines()


def test_the_config_reference_is_current_and_explains_every_key():
    assert page() == PAGE.read_text(encoding="utf-8"), "Run: python entry/config_reference.py"
    assert "|  |" not in page()
