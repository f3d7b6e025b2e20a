"""Goal-conditioned cloning on the slider. It trains in a few seconds."""

from easydict import EasyDict

main_config = EasyDict(
    policy=dict(learn=dict(learning_rate=2e-2, schedule="cosine")),
    pipeline=dict(train_iter=1500),
    hooks=dict(stop_at_loss=dict(below=5e-4)),
)
create_config = EasyDict(
    env=dict(type="slider"),
    dataset=dict(type="slider_scripted"),
    policy=dict(type="goal_bc"),
    evaluator=dict(type="slider_success"),
)
