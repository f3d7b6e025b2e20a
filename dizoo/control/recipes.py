"""Each method's settings for the three runners, sized for a few minutes on one core."""

from typing import Any

from easydict import EasyDict

from dizoo.recipes import changed

TITLES = {
    "bc": "Behaviour cloning",
    "diffuser": "Diffuser",
    "dt": "Decision Transformer",
    "fql": "FQL",
    "iql": "IQL",
    "rebrac": "ReBRAC",
    "td3bc": "TD3+BC",
}
MEDIUM_DATA = dict(quality="medium", episodes_per_task=200, prompt_episodes_per_task=0)
_POLICIES: dict[str, dict[str, Any]] = dict(
    bc=dict(learn=dict(batch_size=256, schedule="cosine")),
    td3bc=dict(target_rate=0.02, reward_scale=0.1, learn=dict(batch_size=256, schedule="cosine")),
    iql=dict(
        reward_scale=0.1,
        inverse_temperature=10.0,
        learn=dict(batch_size=256, schedule="cosine"),
    ),
    rebrac=dict(target_rate=0.02, reward_scale=0.1, learn=dict(batch_size=256, schedule="cosine")),
    fql=dict(target_rate=0.01, reward_scale=0.1, learn=dict(batch_size=256, schedule="cosine")),
    dt=dict(
        context_length=5,
        learn=dict(learning_rate=2e-3, schedule="cosine", warmup_iter=200, max_grad_norm=1.0),
    ),
    diffuser=dict(
        candidates=4,
        model=dict(width=128),
        diffusion=dict(sampling_steps=5, temperature=0.5),
        learn=dict(batch_size=128, learning_rate=2e-3, schedule="cosine", warmup_iter=200),
    ),
)
# How far a critic can be trusted depends on the env. A small error makes the walker fall.
_CHANGES: dict[tuple[str, str], dict[str, Any]] = {
    ("halfcheetah", "rebrac"): dict(actor_penalty=0.02),
    ("halfcheetah", "fql"): dict(alpha=0.1),
    ("walker2d", "td3bc"): dict(alpha=0.3),
    ("walker2d", "rebrac"): dict(actor_penalty=0.3),
    # Few steps of the flow give actions of less spread, and the longer horizon makes a fall cost more.
    ("walker2d", "fql"): dict(
        alpha=0.7,
        target_value="min",
        flow_steps=3,
        discount=0.997,
        reward_scale=0.03,
        target_rate=0.03,
        critic_learning_rate=1e-3,
        model=dict(activation="silu"),
        learn=dict(learning_rate=3e-3),
    ),
}
_ITERATIONS = dict(bc=10_000, td3bc=20_000, iql=20_000, rebrac=20_000, fql=20_000, dt=6000, diffuser=10_000)


def runner(method: str, env: str) -> EasyDict:
    """Return a method's config, on 200 episodes of the zoo's medium data unless `dataset.path` is set."""
    return changed(
        dict(policy=_POLICIES[method]),
        policy=_CHANGES.get((env, method), {}),
        dataset=MEDIUM_DATA,
        pipeline=dict(
            train_iter=_ITERATIONS[method], log_freq=200, eval_freq=_ITERATIONS[method] // 4, save_freq=2000
        ),
    )
