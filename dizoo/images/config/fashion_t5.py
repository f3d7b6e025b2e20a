"""An MMDiT draws Fashion-MNIST in pixels, from captions that T5 embeds."""

from easydict import EasyDict

main_config = EasyDict(
    dataset=dict(caption="a photo of a {}"),
    policy=dict(
        embedder=dict(type="t5", max_tokens=12),
        model=dict(type="mmdit", patch=7, width=96, layers=3),
        diffusion=dict(process=dict(times="logit_normal"), sampling_steps=20, guidance_weight=2.5),
        learn=dict(batch_size=64, learning_rate=2e-3, schedule="cosine", warmup_iter=100, max_grad_norm=1.0),
    ),
    pipeline=dict(train_iter=3000, eval_freq=0, save_freq=1000),
)
create_config = EasyDict(
    env=dict(type="images"), dataset=dict(type="fashion_mnist"), policy=dict(type="image_generator")
)
