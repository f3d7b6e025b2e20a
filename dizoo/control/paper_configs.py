"""The published settings of the offline methods, for each D4RL dataset of the papers' main tables."""

from collections.abc import Mapping
from typing import Any

from easydict import EasyDict

from dizoo.control.recipes import TITLES
from dizoo.plugin import D4RL_PAPERS
from dizoo.recipes import changed

_ADAM = dict(batch_size=256, learning_rate=3e-4)
_TWO_LAYERS = dict(model=dict(hidden_sizes=[256, 256]), learn=_ADAM)
# ReBRAC's β₁ and β₂, as CORL has them.
_PENALTIES = {
    "hopper-medium-v2": (0.01, 0.01),
    "hopper-medium-replay-v2": (0.05, 0.5),
    "hopper-medium-expert-v2": (0.1, 0.01),
    "halfcheetah-medium-v2": (0.001, 0.01),
    "halfcheetah-medium-replay-v2": (0.01, 0.001),
    "halfcheetah-medium-expert-v2": (0.01, 0.1),
    "walker2d-medium-v2": (0.05, 0.1),
    "walker2d-medium-replay-v2": (0.05, 0.01),
    "walker2d-medium-expert-v2": (0.01, 0.01),
    "antmaze-umaze-v2": (0.003, 0.002),
    "antmaze-umaze-diverse-v2": (0.003, 0.001),
    "antmaze-medium-play-v2": (0.001, 0.0005),
    "antmaze-medium-diverse-v2": (0.001, 0.0),
    "antmaze-large-play-v2": (0.002, 0.001),
    "antmaze-large-diverse-v2": (0.002, 0.002),
}
_TARGET_RETURNS = {"hopper": 3600, "halfcheetah": 6000, "walker2d": 5000}


def _is_maze(dataset: str) -> bool:
    return dataset.startswith("antmaze")


def _bc(_: str) -> dict[str, Any]:
    return dict(policy=_TWO_LAYERS)


def _td3bc(dataset: str) -> dict[str, Any]:
    return dict(policy=dict(_TWO_LAYERS, reward_shift=-1.0 if _is_maze(dataset) else 0.0))


def _iql(dataset: str) -> dict[str, Any]:
    shared = dict(
        _TWO_LAYERS,
        learn=dict(_ADAM, schedule="cosine"),
        critic_schedule="constant",
        raw_observations=True,
    )
    if _is_maze(dataset):
        return dict(policy=dict(shared, expectile=0.9, inverse_temperature=10.0, reward_shift=-1.0))
    return dict(policy=dict(shared, return_range=1000.0))


def _rebrac(dataset: str) -> dict[str, Any]:
    actor_penalty, critic_penalty = _PENALTIES[dataset]
    shared = dict(
        model=dict(hidden_sizes=[256] * 3),
        actor_penalty=actor_penalty,
        critic_penalty=critic_penalty,
        raw_observations=True,
    )
    if _is_maze(dataset):
        policy = dict(shared, learn=_ADAM, critic_learning_rate=5e-5, discount=0.999, reward_scale=100.0)
        return dict(policy=policy)
    return dict(policy=dict(shared, learn=dict(batch_size=1024, learning_rate=1e-3)))


def _fql(dataset: str) -> dict[str, Any]:
    policy = dict(
        model=dict(hidden_sizes=[512] * 4, activation="gelu"),
        learn=_ADAM,
        alpha=3.0 if "large" in dataset else 10.0,
        normalise_q=False,
        reward_shift=-1.0,
        raw_observations=True,
    )
    return dict(policy=policy, evaluator=dict(episodes_per_task=50), pipeline=dict(train_iter=500_000))


def _dt(dataset: str) -> dict[str, Any]:
    policy = dict(
        model=dict(width=128, layers=3, dropout=0.1),
        context_length=20,
        return_scale=1000.0,
        target_return=_TARGET_RETURNS[dataset.partition("-")[0]],
        learn=dict(learning_rate=1e-4, weight_decay=1e-4, warmup_iter=10_000, max_grad_norm=0.25),
    )
    schedule = dict(train_iter=100_000, eval_freq=10_000)
    return dict(policy=policy, evaluator=dict(episodes_per_task=100), pipeline=schedule)


def _diffuser(dataset: str) -> dict[str, Any]:
    is_cheetah = dataset.startswith("halfcheetah")
    weight = 1e-3 if is_cheetah else 1e-4 if dataset == "hopper-medium-expert-v2" else 0.1
    policy = dict(
        model=dict(type="temporal_unet", width=32, multipliers=[1, 4, 8] if is_cheetah else [1, 2, 4, 8]),
        value_model=dict(hidden_sizes=[256, 256]),
        horizon=4 if is_cheetah else 32,
        candidates=64,
        guide=dict(weight=weight, steps=2, standardised=False),
        # There the penalty joins the last reward, and here it follows one step later.
        termination_value=-100 / 0.99,
        # There an update is two batches of 32, and the average moves at every tenth.
        learn=dict(batch_size=64, learning_rate=2e-4, ema_decay=0.995**0.1, ema_warmup_iter=2000),
    )
    return dict(policy=policy, pipeline=dict(eval_freq=250_000))


_SETTINGS = dict(bc=_bc, td3bc=_td3bc, iql=_iql, rebrac=_rebrac, fql=_fql, dt=_dt, diffuser=_diffuser)


def _paper(dataset: str, method: str) -> EasyDict:
    is_maze = _is_maze(dataset)
    protocol = dict(
        env=dict(type="d4rl") if is_maze else dict(type="gym", old_capsule_inertia=True),
        dataset=dict(path=dataset),
        policy=dict(type=method),
        evaluator=dict(episodes_per_task=100 if is_maze else 10),
        pipeline=dict(
            train_iter=1_000_000, log_freq=1000, eval_freq=100_000 if is_maze else 5000, save_freq=10_000
        ),
    )
    return changed(protocol, **_SETTINGS[method](dataset))


configs: dict[str, tuple[str, Mapping[str, Any]]] = {
    name: (f"{TITLES[method]} on D4RL's {dataset}, with the published settings.", _paper(dataset, method))
    for name, (dataset, method) in D4RL_PAPERS.items()
}
