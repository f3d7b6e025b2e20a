"""MetaDiffuser on cheetah-vel, tuned for expert demonstrations such as the published prompt files."""

from easydict import EasyDict

from dizoo.recipes import plain_metadiffuser

main_config = plain_metadiffuser(
    dataset=dict(further_prompt_qualities=["medium", "random"]),
    policy=dict(
        ignore_columns=[17, 18, 19],  # The torso's position.
        model=dict(width=256),
        diffusion=dict(sampling_steps=5, temperature=0.6, condition_dropout=0.1),
        guide=dict(reward_weight=0.1, dynamics_weight=0.05),
        learn=dict(batch_size=128, learning_rate=2e-3, schedule="cosine", warmup_iter=100, weight_decay=0.05),
    ),
    evaluator=dict(episodes_per_task=10),
    pipeline=dict(train_iter=12_000, eval_freq=4000, log_freq=100, save_freq=2000),
)
create_config = EasyDict(env=dict(type="cheetah_vel"), policy=dict(type="metadiffuser"))
