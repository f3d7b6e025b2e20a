"""Prompt-DT on ML1 pick-place, sized for a laptop."""

from easydict import EasyDict

from dizoo.recipes import plain_prompt_dt

main_config = plain_prompt_dt(
    dataset=dict(episodes_per_task=2, prompt_episodes_per_task=0),
    policy=dict(
        context_length=1,
        windows_per_prompt=16,
        prompt_length=3,
        prompt_start="tail",
        prompt_columns=[4, 5, 6],  # Where the puck ends up.
        ignore_columns=list(range(7, 39)),  # All but the hand, the gripper and the puck's position.
        use_timesteps=False,
        return_noise=0.3,
        model=dict(activation="gelu"),
        learn=dict(batch_size=32, learning_rate=3e-3, schedule="cosine", warmup_iter=100, max_grad_norm=1.0),
    ),
    evaluator=dict(episodes_per_task=2),
    pipeline=dict(train_iter=3000, eval_freq=0),
)
create_config = EasyDict(env=dict(type="ml1_pick_place"), policy=dict(type="prompt_dt"))
