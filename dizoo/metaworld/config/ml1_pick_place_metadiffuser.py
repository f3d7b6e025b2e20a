"""MetaDiffuser on ML1 pick-place, sized for a laptop."""

from easydict import EasyDict

main_config = EasyDict(
    dataset=dict(episodes_per_task=2, prompt_episodes_per_task=0),
    policy=dict(
        horizon=2,
        context_length=20,
        ignore_columns=list(range(7, 39)),  # All but the hand, the gripper and the puck's position.
        model=dict(width=128),
        context_model=dict(size=8, width=64),
        diffusion=dict(sampling_steps=5, temperature=0.2, condition_dropout=0.1),
        guide=dict(reward_weight=0.1, dynamics_weight=0.05),
        learn=dict(batch_size=256, learning_rate=3e-3, schedule="cosine", warmup_iter=100),
    ),
    evaluator=dict(episodes_per_task=2),
    pipeline=dict(train_iter=5000, eval_freq=0, log_freq=100, save_freq=2000),
)
create_config = EasyDict(env=dict(type="ml1_pick_place"), policy=dict(type="metadiffuser"))
