"""RAE and DiT-DH-XL on ImageNet at 256 pixels, for GPUs. Set dataset.path to the folder of train and val."""

from easydict import EasyDict

# 16 epochs for the decoder and 80 for the generator, of 1,251 batches each.
_DECODER_ITER, _GENERATOR_ITER = 20_000, 100_000

main_config = EasyDict(
    dataset=dict(size=256, channels=3),
    policy=dict(
        autoencoder=dict(
            type="rae",
            encoder="facebook/dinov2-with-registers-base",
            encoder_size=224,
            width=1152,
            layers=28,
            heads=16,
        ),
        decoder=dict(
            share=_DECODER_ITER / (_DECODER_ITER + _GENERATOR_ITER),
            perceptual_weight=1.0,
            adversarial_weight=0.75,
        ),
        # The latents would take 500 GB.
        cache=False,
        model=dict(type="ddt", width=1152, layers=28, heads=16, head_width=2048, head_layers=2),
        diffusion=dict(process=dict(times="logit_normal"), sampling_steps=50),
        learn=dict(
            batch_size=1024,
            micro_batch_size=16,
            learning_rate=2e-4,
            schedule="cosine",
            warmup_iter=1000,
            max_grad_norm=1.0,
            ema_decay=0.9995,
            ema_warmup_iter=1000,
        ),
    ),
    evaluator=dict(
        samples=10_000, batch_size=50, classifier="microsoft/resnet-50", features="facebook/dinov2-small"
    ),
    pipeline=dict(
        train_iter=_DECODER_ITER + _GENERATOR_ITER, eval_freq=10_000, save_freq=2000, keep_checkpoints=2
    ),
)
create_config = EasyDict(env=dict(type="images"), policy=dict(type="image_generator"))
