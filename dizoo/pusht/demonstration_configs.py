"""Cloning Push-T's demonstrations and fine-tuning online, by a diffusion policy and by a plain one."""

from collections.abc import Mapping
from typing import Any

from dizoo.recipes import changed

_DATA = "Set dataset.path to pusht_cchi_v7_replay.zarr."
# An action is a target for the agent, whose position begins the observation.
_SHARED = dict(
    env=dict(type="pusht"), dataset=dict(columns=dict(observations="state")), policy=dict(relative_to=0)
)
_CHUNKS = dict(chunk_length=12, replan_every=8, diffusion=dict(process=dict(type="flow"), sampling_steps=8))
_PLAIN = dict(model=dict(hidden_sizes=[256] * 4, activation="mish"))
_CLONING = changed(
    _SHARED,
    policy=dict(
        learn=dict(batch_size=256, learning_rate=2e-3, schedule="cosine", warmup_iter=500, weight_decay=0.05)
    ),
    pipeline=dict(train_iter=16_000, log_freq=200, eval_freq=0, save_freq=2000),
)
_FINE_TUNING = changed(
    _SHARED,
    policy=dict(
        critic_model=dict(hidden_sizes=[256, 256]),
        critic_warmup_iter=4,
        learn=dict(learning_rate=5e-5, schedule="linear"),
    ),
    collector=dict(env_num=96, epochs=5),
    # Fifty episodes cannot tell two success rates apart.
    evaluator=dict(episodes_per_task=200),
    pipeline=dict(env_step=1_500_000, threads=1, log_freq=1, eval_freq=0, save_freq=5),
)

configs: dict[str, tuple[str, Mapping[str, Any]]] = {
    "pusht_bc": (
        f"Behaviour cloning on Push-T. {_DATA}",
        changed(_CLONING, policy=dict(_PLAIN, type="bc", error="absolute")),
    ),
    "pusht_diffusion_bc": (
        f"A diffusion policy on Push-T. {_DATA}",
        changed(_CLONING, policy=dict(_CHUNKS, type="diffusion_bc", pad_chunks=True)),
    ),
    "pusht_pixels_diffusion_bc": (
        f"A diffusion policy on Push-T from pixels, sized for a GPU. {_DATA}",
        changed(
            _CLONING,
            env=dict(pixels=True),
            policy=dict(
                _CHUNKS,
                type="diffusion_bc",
                pad_chunks=True,
                observation_steps=2,
                image_encoder=dict(channels=[32, 64, 64, 64]),
                learn=dict(batch_size=64, learning_rate=1e-3),
            ),
            pipeline=dict(train_iter=60_000),
        ),
    ),
    "pusht_dppo": (
        f"DPPO on Push-T. It first pre-trains pusht_diffusion_bc. {_DATA}",
        changed(
            _FINE_TUNING,
            policy=dict(
                _CHUNKS,
                type="dppo",
                init_from="pusht_diffusion_bc",
                clip=0.03,
                advantage=dict(discount=0.9, trace_decay=0.7),
                learn=dict(batch_size=512),
            ),
            collector=dict(rollout_length=40),
        ),
    ),
    # A decision is one step here and eight there, so these settings are DPPO's for each step.
    "pusht_ppo": (
        f"Gaussian PPO on Push-T, DPPO's baseline. It first pre-trains pusht_bc. {_DATA}",
        changed(
            _FINE_TUNING,
            policy=dict(
                _PLAIN,
                type="ppo",
                init_from="pusht_bc",
                initial_std=0.03,
                advantage=dict(discount=0.987, trace_decay=0.956),
                learn=dict(batch_size=4096),
            ),
            collector=dict(rollout_length=320),
        ),
    ),
}
