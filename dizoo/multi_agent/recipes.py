"""What the multi-agent configs share."""

from easydict import EasyDict

from dizoo.recipes import changed


def _on_policy(env_step: int) -> EasyDict:
    every = max(env_step // 10_240, 1)
    return EasyDict(
        policy=dict(
            advantage=dict(trace_decay=0.9),
            entropy_weight=0.01,
            learn=dict(batch_size=512, learning_rate=1e-3, schedule="linear", max_grad_norm=0.5),
        ),
        collector=dict(env_num=32, rollout_length=32, epochs=4),
        # Actions are sampled, as in the papers: an agent that sees only part of the grid can circle for good.
        evaluator=dict(episodes_per_task=200, explore=True),
        pipeline=dict(env_step=env_step, threads=1, log_freq=10, eval_freq=every, save_freq=50),
    )


def sable(env_step: int, memory: bool = False) -> EasyDict:
    """Return Sable, for that many steps."""
    return changed(_on_policy(env_step), policy=dict(memory=memory, model=dict(heads=2)))


def independent_ppo(env_step: int) -> EasyDict:
    """Return the baseline, in which all agents share one actor and one critic and each sees for itself."""
    return _on_policy(env_step)
