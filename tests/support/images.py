"""Small pictures of bars, and tiny random networks of the real transformers classes."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import dingen
from dingen.modes.assembly import assemble
from dingen.modes.launch import plan

WORDS = ["tall", "wide", "a", "bar", "thin", "system", "user", "assistant", "draw"]
TEMPLATE = (
    "{% for turn in messages %}<start> {{ turn.role }} {{ turn.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<start> assistant{% endif %}"
)
LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
VISION = LAYERS | {"image_size": 16, "patch_size": 4}
TOKENS = {"vocab_size": len(WORDS) + 4, "pad_token_id": 0, "eos_token_id": 3, "bos_token_id": 2}
CLIP_TEXT = LAYERS | TOKENS | {"max_position_embeddings": 6}
T5 = TOKENS | {"d_model": 48, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}


def write_bars(folder=Path("bars"), count=20):
    """Two classes of 8 by 8 pictures: a bright column or a bright row, on dim noise."""
    generator = np.random.default_rng(0)
    for name in ("tall", "wide"):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            pixels = generator.integers(0, 30, (8, 8), np.uint8)
            pixels[:, index % 3 + 2 : index % 3 + 4] = 230
            Image.fromarray(pixels if name == "tall" else pixels.T).save(folder / name / f"{index}.png")
    return folder


def write_tokenizer(folder, ends=True):
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    names = ["<pad>", "<unknown>", "<start>", "<end>", *WORDS]
    tokenizer = Tokenizer(models.WordLevel({name: index for index, name in enumerate(names)}, "<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if ends:
        tokenizer.post_processor = processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", 3)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<end>", chat_template=TEMPLATE
    ).save_pretrained(folder)


def write_network(folder, class_name, seed=0, **settings):
    import transformers

    network = getattr(transformers, class_name)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        network(network.config_class(**settings)).save_pretrained(folder)
    statistics = {"size": {"height": 16, "width": 16}, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2] * 3}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(statistics))
    return str(folder)


def tiny_encoder(folder="encoder", seed=0):
    return write_network(folder, "Dinov2Model", seed, **VISION)


def tiny_t5(folder="t5", seed=0):
    write_tokenizer(folder)
    return write_network(folder, "T5EncoderModel", seed, **T5)


def tiny_rae(**settings):
    sizes = {"encoder_size": 8, "width": 32, "layers": 1, "heads": 2, "noise": 0.1}
    return {"type": "rae", "encoder": tiny_encoder(), **sizes, **settings}


@dingen.REWARD_REGISTRY.register("brightness")
def brightness(images):
    """The mean of the pixels."""
    return images.flatten(1).mean(1)


def image_config(**policy):
    if not Path("bars").exists():
        write_bars()
    config = {
        "env": {"type": "images"},
        "dataset": {"path": "bars"},
        "policy": {
            "type": "image_generator",
            "learn": {"batch_size": 6, "learning_rate": 3e-3},
            **policy,
            "model": {"width": 32, "layers": 2, "heads": 2, "patch": None, **policy.get("model", {})},
        },
        "evaluator": {"samples": 8, "shown": 1},
        "pipeline": {"train_iter": 4, "log_freq": 1, "eval_freq": 0, "device": "cpu", "threads": 1},
    }
    if policy.get("type") == "flow_grpo":
        config["env"] |= {"rewards": {"brightness": {}}, "import_names": [__name__]}
        config["collector"] = {"group_size": 4}
    return config


def image_feed(overrides=None, **policy):
    """Return a policy whose zero layers have been filled, and its source."""
    (job,) = plan("serial_pipeline", image_config(**policy), [], overrides or {}, None, False)
    assembly = assemble(job.config, to_train=True)
    source = assembly.feed(fit_statistics=True).source
    fill_zeros(assembly.policy)
    return assembly.policy, source


@torch.no_grad()
def fill_zeros(network):
    for parameter in network.parameters():
        if not parameter.any():
            parameter.normal_(std=0.05)
    return network
