"""Lists and ranges."""

from collections import Counter

import pytest

import dingen
from dingen.modes.grids.space import Range, combinations, parse_space, value_at


@pytest.mark.parametrize(
    ("given", "values"),
    [
        ({"low": 0, "high": 0.3, "points": 4}, [0, 0.1, 0.2, 0.3]),
        ({"low": 1e-5, "high": 1e-2, "log": True, "points": 4}, [1e-5, 1e-4, 1e-3, 1e-2]),
        ({"low": 0.99, "high": 0.999, "points": 3}, [0.99, 0.9945, 0.999]),
        ({"low": 32, "high": 256, "log": True, "integer": True, "points": 4}, [32, 64, 128, 256]),
        ([[8, 8], None, "relu"], [[8, 8], None, "relu"]),
    ],
)
def test_points_are_evenly_spaced_from_end_to_end(given, values):
    assert parse_space({"a": {"b.c": given}}, "space") == {"a.b.c": values}


def test_a_draw_is_uniform_on_the_ranges_own_scale():
    assert Range(low=2, high=4).at(0.25) == 2.5
    assert Range(low=1e-6, high=1e-2, log=True).at(0.25) == 1e-5
    assert Range(low=1e-4, high=1e-3, log=True).at(0.5) == 0.00031623
    shares = [(n + 0.5) / 300 for n in range(300)]
    for axis in (Range(low=1, high=3, integer=True), [1, 2, 3]):
        assert Counter(repr(value_at(axis, share)) for share in shares) == {"1": 100, "2": 100, "3": 100}


def test_combinations_are_counted():
    space = parse_space({"a": [1, 2], "b": {"low": 3, "high": 7, "integer": True}}, "space")
    assert combinations(space) == 10
    assert combinations(space | {"c": Range(low=0, high=1)}) == float("inf")


def test_a_key_that_is_called_low_is_no_range():
    assert parse_space({"noise": {"low": [1, 2]}}, "space") == {"noise.low": [1, 2]}


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (3, "space.a is 3. Give a list"),
        ([], r"space.a is \[\]"),
        ([1, 2, 1], "a value twice"),
        ({"min": 1, "max": 2}, "space.a.min is 1. Give a list .* or a range such as {low"),
        ({"low": 1}, "range of space.a, high: is required"),
        ({"low": 2, "high": 1}, "range of space.a, low: is 2, and high is 1"),
        ({"low": 0, "high": 1, "log": True}, "no logarithm"),
        ({"low": 0.5, "high": 3, "integer": True}, "has a fraction"),
        ({"low": 1, "high": 3, "integer": True, "points": 4}, "some would be equal"),
        ({"low": 1, "high": 3, "int": True}, "Did you mean 'integer'"),
    ],
)
def test_a_mistake_is_named(given, words):
    with pytest.raises(dingen.UserError, match=words):
        parse_space({"a": given}, "space")
