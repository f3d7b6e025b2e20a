"""What the multi-agent configs share."""

from collections.abc import Callable

from easydict import EasyDict

from dizoo.recipes import changed

_ENVS, _DECISIONS, _EVALUATIONS = 128, 16, 10


def independent_ppo(env_step: int) -> EasyDict:
    """Return the baseline, in which all agents share one actor and one critic, and each sees for itself."""
    iterations = -(-env_step // (_ENVS * _DECISIONS))
    return EasyDict(
        policy=dict(
            # A time limit is bootstrapped, so only the discount makes the agents hurry.
            advantage=dict(discount=0.95, trace_decay=0.9),
            entropy_weight=0.03,
            value_clip=None,
            learn=dict(batch_size=512, learning_rate=1e-3, schedule="linear", max_grad_norm=0.5),
        ),
        collector=dict(env_num=_ENVS, rollout_length=_DECISIONS, epochs=3),
        # Actions are sampled: an agent that sees only part of the grid can otherwise circle for good.
        evaluator=dict(episodes_per_task=200, explore=True),
        pipeline=dict(
            env_step=env_step, threads=1, log_freq=5, eval_freq=-(-iterations // _EVALUATIONS), save_freq=25
        ),
    )


def sable(env_step: int, memory: bool = False) -> EasyDict:
    """Return Sable, with the baseline's settings wherever both have one."""
    return changed(
        independent_ppo(env_step), policy=dict(memory=memory, value_weight=0.25, model=dict(heads=2))
    )


def for_warehouse(recipe: Callable[[int], EasyDict]) -> EasyDict:
    """Return either recipe for episodes of 500 steps, in which a random team delivers almost nothing."""
    return changed(
        recipe(1_500_000),
        policy=dict(
            advantage=dict(discount=0.99, trace_decay=0.95),
            entropy_weight=0.01,
            learn=dict(batch_size=2048, schedule="constant"),
        ),
        collector=dict(env_num=64, rollout_length=128, epochs=4),
        evaluator=dict(episodes_per_task=20),
        pipeline=dict(eval_freq=23),
    )
