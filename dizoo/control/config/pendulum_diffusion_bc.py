"""A diffusion policy on the pendulum: the zoo's medium data, or a file in dataset.path."""

from easydict import EasyDict

from dizoo.control.recipes import MEDIUM_DATA

main_config = EasyDict(
    dataset=MEDIUM_DATA,
    policy=dict(
        model=dict(width=64, layers=1),
        diffusion=dict(process=dict(steps=5)),
        learn=dict(batch_size=256, learning_rate=3e-3, schedule="cosine"),
    ),
    evaluator=dict(episodes_per_task=50),
    pipeline=dict(train_iter=1500, eval_freq=0, save_freq=0),
)
create_config = EasyDict(env=dict(type="gym_pendulum"), policy=dict(type="diffusion_bc"))
