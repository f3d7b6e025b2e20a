"""A decoder for DINOv2's tokens of Fashion-MNIST, and then a class-conditional flow among those tokens."""

from easydict import EasyDict

main_config = EasyDict(
    dataset=dict(limit=40_000),
    policy=dict(
        autoencoder=dict(type="rae", noise=0.2),
        decoder=dict(share=0.85, squared_weight=10.0),
        model=dict(type="ddt", layers=3),
        diffusion=dict(process=dict(times="logit_normal", shift=2.5), sampling_steps=20, guidance_weight=2.5),
        learn=dict(batch_size=64, learning_rate=2e-3, schedule="cosine", warmup_iter=100, max_grad_norm=1.0),
    ),
    pipeline=dict(train_iter=10_800, eval_freq=0, save_freq=1000),
)
create_config = EasyDict(
    env=dict(type="images"), dataset=dict(type="fashion_mnist"), policy=dict(type="image_generator")
)
