"""A tiny random language model with a token for each of a few characters, and a task that it can learn."""

import json
from pathlib import Path

import torch

import dingen
from dingen.modes.assembly import assemble
from dingen.modes.launch import plan

CHARACTERS = "0123 .ab"
TEMPLATE = (
    "{% for turn in messages %}{{ turn.content }}.{% endfor %}{% if add_generation_prompt %} {% endif %}"
)


def long_rope(switch):
    """Settings with which a pass of more than `switch` tokens encodes all its positions differently."""
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 2.0, "rope_theta": 1e4}
    length = {"original_max_position_embeddings": switch}
    return {"rope_parameters": {"rope_type": "longrope", **factors, **length}, **length}


def write_tiny_model(folder, architecture="llama", seed=0, **settings):
    import transformers
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    names = ["<end>", "<unknown>", *CHARACTERS]
    tokenizer = Tokenizer(models.WordLevel({name: index for index, name in enumerate(names)}, "<unknown>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.Split(Regex("[\\s\\S]"), "isolated"),
        decoders.Fuse(),
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", unk_token="<unknown>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {
        "intermediate_size": 64,
        "head_dim": 16,
        "max_position_embeddings": 600,
        "initializer_range": 0.1,
    }
    tokens = {"vocab_size": len(names), "eos_token_id": 0, "bos_token_id": None, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(architecture, **sizes | tokens | settings)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@dingen.REWARD_REGISTRY.register("begins_right")
def begins_right(responses, answers):
    """1 if the response begins with the answer."""
    return [response.startswith(answer) for response, answer in zip(responses, answers, strict=True)]


def language_config(model, /, **policy):
    """Prompts of uneven length end in a digit, which the response should repeat."""
    fillers = [format(number, "b").replace("0", "a").replace("1", "b") for number in range(1, 31)]
    rows = [{"prompt": filler + digit, "answer": digit} for filler in fillers for digit in "0123"]
    Path("prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {
        "env": {"type": "prompts", "rewards": {"begins_right": {}}, "import_names": [__name__]},
        "dataset": {"path": "prompts.jsonl", "test_size": 20},
        "policy": {
            "type": "grpo",
            "max_prompt_tokens": 12,
            "max_new_tokens": 4,
            "learn": {"batch_size": 6, "learning_rate": 1e-3},
            **policy,
            "model": {"name": str(model), **policy.get("model", {})},
        },
        "pipeline": {"train_iter": 4, "log_freq": 1, "eval_freq": 0, "device": "cpu", "threads": 1},
    }


def group_collector(model, /, overrides=None, **policy):
    (job,) = plan("serial_pipeline", language_config(model, **policy), [], overrides or {}, None, False)
    return assemble(job.config, to_train=True).feed(fit_statistics=False).source
