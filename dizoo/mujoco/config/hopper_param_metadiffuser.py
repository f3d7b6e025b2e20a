"""MetaDiffuser on hopper-param, sized for a laptop."""

from easydict import EasyDict

from dizoo.recipes import plain_metadiffuser

main_config = plain_metadiffuser(
    dataset=dict(episodes_per_task=8, prompt_episodes_per_task=1),
    policy=dict(
        horizon=2,
        context_length=20,
        first_action_weight=20,
        model=dict(width=128),
        context_model=dict(size=8, width=64),
        diffusion=dict(sampling_steps=5, temperature=0.2, condition_dropout=0.1),
        guide=dict(reward_weight=0.1, dynamics_weight=0.05),
        learn=dict(batch_size=128, learning_rate=3e-3, schedule="cosine", warmup_iter=100),
    ),
    evaluator=dict(episodes_per_task=10),
    pipeline=dict(train_iter=6000, eval_freq=0, log_freq=100, save_freq=2000),
)
create_config = EasyDict(env=dict(type="hopper_param"), policy=dict(type="metadiffuser"))
