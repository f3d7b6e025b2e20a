import pytest

from dingen.config.incidental import INCIDENTAL, is_among


@pytest.mark.parametrize(
    ("key", "expected"),
    [("dataset.path", True), ("loggers.wandb.project", True), ("dataset.path_length", False)],
)
def test_a_key_is_incidental_only_by_its_whole_name_or_its_section(key, expected):
    assert is_among(key, INCIDENTAL) is expected
