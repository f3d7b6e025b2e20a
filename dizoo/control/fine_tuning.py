"""Pre-training and online fine-tuning of the three runners: sized for a CPU, and as in the DPPO paper."""

from easydict import EasyDict

from dizoo.control.recipes import MEDIUM_DATA
from dizoo.recipes import changed

_NETWORK = dict(model=dict(width=128, layers=2), diffusion=dict(process=dict(steps=10, prediction="noise")))
# The standard deviation of a hopper's returns is more than half their mean.
_EVALUATOR = dict(episodes_per_task=50)
_PAPER_NETWORK = dict(
    model=dict(width=512, layers=1), diffusion=dict(process=dict(steps=20, prediction="noise"))
)


def diffusion_bc() -> EasyDict:
    """Return the pre-training, on 200 episodes of the zoo's medium data unless `dataset.path` is set."""
    return changed(
        dict(policy=_NETWORK),
        policy=dict(learn=dict(batch_size=256, learning_rate=2e-3, schedule="cosine")),
        dataset=MEDIUM_DATA,
        evaluator=_EVALUATOR,
        pipeline=dict(train_iter=8000, log_freq=200, eval_freq=0, save_freq=2000),
    )


def dppo(pretraining: str) -> EasyDict:
    """Return DPPO, starting from that zoo config."""
    policy = dict(clip=0.03, advantage=dict(trace_decay=0.8), learn=dict(batch_size=256))
    return changed(_fine_tuning(pretraining), policy=_NETWORK | policy, collector=dict(rollout_length=64))


def gaussian_ppo(pretraining: str) -> EasyDict:
    """Return the baseline. Its decisions are single steps, so it takes four for each of DPPO's."""
    policy = dict(initial_std=0.2, learn=dict(batch_size=1024))
    return changed(_fine_tuning(pretraining), policy=policy, collector=dict(rollout_length=256))


def _fine_tuning(pretraining: str) -> EasyDict:
    return EasyDict(
        policy=dict(
            init_from=pretraining,
            # Until the critic knows what a fall costs, the policy trades balance for speed.
            critic_model=dict(hidden_sizes=[256, 256]),
            critic_warmup_iter=3,
            learn=dict(learning_rate=3e-4, schedule="linear"),
        ),
        collector=dict(env_num=64, epochs=5),
        evaluator=_EVALUATOR,
        pipeline=dict(env_step=980_000, threads=1, log_freq=1, eval_freq=10, save_freq=5),
    )


def paper_diffusion_bc(dataset: str) -> EasyDict:
    """Return the published pre-training: 200 passes over a million steps."""
    learn = dict(
        batch_size=128, schedule="cosine", weight_decay=1e-6, ema_decay=0.9995, ema_warmup_iter=156_000
    )
    return changed(
        dict(policy=_PAPER_NETWORK),
        policy=dict(learn=learn),
        dataset=dict(path=dataset),
        pipeline=dict(train_iter=1_560_000, log_freq=5000, eval_freq=156_000, save_freq=20_000),
    )


def paper_dppo(pretraining: str) -> EasyDict:
    """Return the published fine-tuning, which draws pairs."""
    return changed(
        dict(policy=_PAPER_NETWORK),
        policy=dict(
            init_from=pretraining,
            tuned_steps=10,
            loss_form="pairs",
            target_kl=1.0,
            critic_model=dict(hidden_sizes=[256, 256, 256], activation="mish"),
            learn=dict(batch_size=50_000, micro_batch_size=10_000, learning_rate=1e-4),
        ),
        collector=dict(env_num=40, rollout_length=500, epochs=5, workers=8),
        evaluator=dict(episodes_per_task=40),
        pipeline=dict(train_iter=900, log_freq=1, eval_freq=9, save_freq=9),
    )
