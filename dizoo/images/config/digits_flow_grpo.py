"""Flow-GRPO teaches digits_flow to write in bold, while the KL penalty keeps the digits legible."""

from easydict import EasyDict

from dizoo.images.config import digits_flow

_PRETRAINED = digits_flow.main_config.policy

main_config = EasyDict(
    env=dict(rewards=dict(bold_strokes=dict(success_from=0.5))),
    policy=dict(
        init_from="digits_flow",
        model=_PRETRAINED.model,
        diffusion=_PRETRAINED.diffusion,
        kl_weight=0.2,
        learn=dict(batch_size=10, learning_rate=3e-4, schedule="linear"),
    ),
    pipeline=dict(train_iter=300, log_freq=10, eval_freq=100, save_freq=100),
)
create_config = EasyDict(env=dict(type="images"), dataset=dict(type="digits"), policy=dict(type="flow_grpo"))
