"""The interquartile mean, its stratified bootstrap and performance profiles (Agarwal et al., 2021)."""

from collections.abc import Callable, Sequence

import numpy as np

RESAMPLES = 2000
_ENDS = 2.5, 97.5


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Return the mean of the last axis without its lowest and its highest quarter, each rounded down."""
    cut = scores.shape[-1] // 4
    return np.sort(scores, axis=-1)[..., cut : scores.shape[-1] - cut].mean(-1)


def share_above(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return the performance profile [..., thresholds]: the share of the last axis that exceeds each."""
    return np.stack([(scores > threshold).mean(-1) for threshold in thresholds], axis=-1)


def bootstrap_interval(
    strata: Sequence[np.ndarray], statistic: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the ends of a 95% interval. Runs are drawn again within each stratum, which is one dataset.

    `statistic` reduces the last axis of the pooled scores. The same scores always give the same interval.
    """
    rng = np.random.default_rng(0)
    draws = np.concatenate(
        [rng.choice(np.sort(stratum), (RESAMPLES, len(stratum))) for stratum in strata], axis=1
    )
    low, high = np.percentile(statistic(draws), _ENDS, axis=0)
    return low, high


def mean_interval(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ends of a 95% interval for the mean over the first axis."""
    return bootstrap_interval([np.arange(len(values))], lambda drawn: values[drawn].mean(1))
