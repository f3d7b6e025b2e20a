"""MAPO on GSM8K, for a GPU. Set dataset.path to a checkout of openai/grade-school-math."""

from easydict import EasyDict

main_config = EasyDict(
    env=dict(rewards=dict(numeric_answer=dict(weight=0.9), format=dict(weight=0.1))),
    dataset=dict(suffix=" Reason step by step, and put the final number in \\boxed{}."),
    policy=dict(
        model=dict(name="Qwen/Qwen2.5-1.5B-Instruct"),
        advantage=dict(type="mapo"),
        max_new_tokens=512,
        upper_clip=0.28,
        learn=dict(batch_size=16, micro_batch_size=1, warmup_iter=10),
    ),
    collector=dict(batches=2),
    pipeline=dict(train_iter=470, log_freq=1, eval_freq=100, save_freq=25, keep_checkpoints=2),
)
create_config = EasyDict(env=dict(type="prompts"), policy=dict(type="grpo"))
