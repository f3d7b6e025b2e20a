"""MetaDiffuser on cheetah-vel with the paper's U-Net, horizon and schedule."""

from easydict import EasyDict

main_config = EasyDict(
    dataset=dict(episodes_per_task=100),
    policy=dict(
        horizon=16,
        context_share=0.1,
        model=dict(type="temporal_unet"),
        context_model=dict(size=64, width=256, encoder_layers=3, activation="mish"),
        diffusion=dict(temperature=0.5, condition_dropout=0.3, guidance_weight=1.6),
        guide=dict(reward_weight=0.1, dynamics_weight=0.1),
        learn=dict(batch_size=32, learning_rate=2e-4, ema_decay=0.995),
    ),
    evaluator=dict(episodes_per_task=10),
    pipeline=dict(train_iter=1_100_000, eval_freq=100_000, log_freq=1000, save_freq=10_000),
)
create_config = EasyDict(env=dict(type="cheetah_vel"), policy=dict(type="metadiffuser"))
