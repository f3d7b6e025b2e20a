import pytest

from dingen.utils.figures import column_formats, figure


@pytest.mark.parametrize(
    ("value", "text"), [(-25.616, "-25.62"), (0.0, "0.00"), (0.25, "0.25"), (-0.000123456, "-0.000123")]
)
def test_a_small_score_keeps_its_digits(value, text):
    assert figure(value) == text


def test_each_column_is_formatted_by_its_largest_number():
    rows = [{"task": 1, "return": 0.001, "error": 0.002}, {"task": 2, "return": 3.0, "note": "x"}]
    assert column_formats(rows) == [".2f", ".2f", ".5f", ".2f"]
