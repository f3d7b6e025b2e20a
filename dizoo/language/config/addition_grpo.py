"""GRPO teaches SmolLM2-135M-Instruct to add three-digit numbers, on a CPU."""

from easydict import EasyDict

# The model's own template adds a system turn, which would double every prompt.
_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

main_config = EasyDict(
    policy=dict(
        model=dict(
            name="HuggingFaceTB/SmolLM2-135M-Instruct", chat_template=_TEMPLATE, train_embeddings=False
        ),
        max_prompt_tokens=40,
        max_new_tokens=4,
        learn=dict(learning_rate=4e-5, schedule="linear", warmup_iter=10),
    ),
    collector=dict(group_size=16),
    pipeline=dict(train_iter=260, log_freq=10, eval_freq=0, save_freq=130, keep_checkpoints=1),
)
create_config = EasyDict(env=dict(type="prompts"), dataset=dict(type="addition"), policy=dict(type="grpo"))
