"""A class-conditional flow on 8 by 8 digits, in pixels."""

from easydict import EasyDict

main_config = EasyDict(
    policy=dict(
        model=dict(width=64, layers=3),
        diffusion=dict(sampling_steps=20),
        learn=dict(batch_size=64, learning_rate=2e-3, schedule="cosine", warmup_iter=100, max_grad_norm=1.0),
    ),
    pipeline=dict(train_iter=3000, eval_freq=1000, save_freq=1000),
)
create_config = EasyDict(
    env=dict(type="images"), dataset=dict(type="digits"), policy=dict(type="image_generator")
)
