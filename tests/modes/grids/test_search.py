"""The three searches, on functions whose best value is known."""

import math
from statistics import median

from dingen.modes.grids.search import Trial, next_round
from dingen.modes.grids.settings import SweepConfig
from dingen.modes.grids.space import Range

RATE = Range(low=1e-6, high=1, log=True)


def searched(space, search, budget, score=lambda values: 0.0, **settings):
    sweep, trials, rounds = SweepConfig(search=search, trials=budget, **settings), [], []
    while len(trials) < budget:
        rounds.append(len(new := next_round(space, sweep, budget, trials)))
        for trial in new:
            value = score(trial.values)
            trial.scores, trial.failures = ({}, {"10": "diverged"}) if value is None else ({"10": value}, {})
        trials += new
    return trials, rounds


def test_a_grid_search_tries_every_combination():
    trials, rounds = searched({"a": ["x", "y"], "b": Range(low=1, high=2, integer=True)}, "grid", 4)
    assert [tuple(trial.values.values()) for trial in trials] == [("x", 1), ("x", 2), ("y", 1), ("y", 2)]
    assert rounds == [4]


def test_no_settings_are_tried_twice():
    space = {"a": [[8], [8, 8], None], "b": Range(low=1, high=3, integer=True)}
    for search, expected in (("random", [9]), ("optuna", [5, 2, 2])):
        trials, rounds = searched(space, search, 9, lambda values: values["b"])
        assert (len({str(trial.values) for trial in trials}), rounds) == (9, expected)


def test_configs_that_share_a_key_draw_the_same_values_of_it():
    def rates(space, **settings):
        return [trial.values["rate"] for trial in searched(space, "random", 4, **settings)[0]]

    assert (
        rates({"rate": RATE}) == rates({"other": RATE, "rate": RATE}) != rates({"rate": RATE}, search_seed=1)
    )


def test_optuna_closes_in_on_the_best_value_and_avoids_what_fails():
    def score(values):
        return None if values["rate"] > 1e-2 else -abs(math.log10(values["rate"]) + 4)

    guided = [
        trial.score
        for seed in range(3)
        for trial in searched({"rate": RATE}, "optuna", 24, score, search_seed=seed)[0][10:]
    ]
    # Of random draws a third would fail, and the others would typically be one decade off.
    assert guided.count(None) < len(guided) / 6
    assert median(score for score in guided if score is not None) > -0.6


def test_a_trial_scores_the_mean_of_its_seeds_unless_one_failed():
    assert Trial({}, {"10": 1.0, "11": 4.0}).score == 2.5
    assert Trial({}, {"10": 9.0}, {"11": "diverged"}).score is None
