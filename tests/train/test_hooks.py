"""The hooks that every run has."""

import pytest

from dingen.modes.assembly import Assembly
from dingen.run.evaluation import Evaluation


@pytest.mark.parametrize(
    ("scores", "is_fine_tuning", "warns"),
    [
        ((100, 70), True, True),
        ((-100, -130), True, True),
        ((-100, -120), True, False),
        ((9, 1), False, False),
    ],
)
def test_fine_tuning_that_ends_well_below_its_start_warns(scores, is_fine_tuning, warns, train, monkeypatch):
    start = {"policy.init_from": str(train("start").run_dir)} if is_fine_tuning else {}
    coming = iter(scores)
    monkeypatch.setattr(Assembly, "evaluate", lambda _: Evaluation(float(next(coming)), {}))
    found = train(overrides=start).warnings
    assert ["lowered the score" in warning for warning in found] == [True] * warns
