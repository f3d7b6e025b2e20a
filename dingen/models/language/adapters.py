"""Merging PEFT adapters into a language model: those that its folder holds, and those that were trained."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dingen.errors import UserError
from dingen.models.pretrained import Pretrained
from dingen.utils.extras import import_extra

_SETTINGS = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_BASE_WEIGHTS = [
    name + index for name in ("model.safetensors", "pytorch_model.bin") for index in ("", ".index.json")
]
_TOKENIZER = ("tokenizer_config.json", "tokenizer.json")


def has_adapters(source: Pretrained) -> bool:
    """Tell whether the folder, or the hub's repository, holds any file of a PEFT adapter."""
    return bool(source.file(_SETTINGS)) or any(Path(source.name, name).is_file() for name in _WEIGHTS)


def load_merged(source: Pretrained, above: tuple[str, ...] = ()) -> tuple[Any, Pretrained]:
    """Return the model in float32 with the source's adapters merged into it, and where its tokenizer is.

    `above` names the sources whose adapters build on this one.
    """
    if not has_adapters(source):
        return source.network("AutoModelForCausalLM"), source
    peft = import_extra("peft", "llm", f"The adapter in {source.name}")
    try:
        if not (source.file(_SETTINGS) and source.file(*_WEIGHTS)):
            raise ValueError(f"They need both {_SETTINGS} and {_WEIGHTS[0]}")
        if Path(source.name).is_dir() and source.file(*_BASE_WEIGHTS):
            model, base = source.network("AutoModelForCausalLM", adapters=False), source
        else:
            model, base = load_merged(_base_of(source, above), (*above, source.name))
        # peft only warns of what is refused here.
        with warnings.catch_warnings(action="ignore"):
            model = merged(_attached(peft, model, source), source.name)
        return model, source if source.file(*_TOKENIZER) else base
    except UserError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise UserError(
            f"Cannot load the adapters in {source.name}: {cause:.300}. Restore their files and the base "
            f"model that they were trained on, or set {source.key} to a model without adapters."
        ) from error


def _base_of(source: Pretrained, above: tuple[str, ...]) -> Pretrained:
    name = json.loads(Path(source.file(_SETTINGS) or "").read_text()).get("base_model_name_or_path")
    key = f"base_model_name_or_path in {source.name}/{_SETTINGS}"
    # A relative path is from wherever the adapter was trained, which was often beside it.
    folders = (start / name for start in (Path(), Path(source.name).parent) if name)
    name = next((str(folder.resolve()) for folder in folders if folder.is_dir()), name)
    if not name or name in (*above, source.name):
        raise UserError(f"{source.name} holds adapters, and no base model for them. Set {key} to one.")
    return source._replace(name=name, key=key, role="base model", revision=None)


def _attached(peft: Any, model: Any, source: Pretrained) -> Any:
    settings = peft.PeftConfig.from_pretrained(source.name, revision=source.revision)
    if settings.is_prompt_learning or settings.is_adaption_prompt:
        raise UserError(
            f"{source.name} holds a learned prompt ({settings.peft_type.value}), which cannot be merged into "
            f"weights. Set {source.key} to its base model, or to LoRA adapters."
        )
    # An adapter that was trained with further tokens holds the longer embedding.
    embedding = next(name for name, layer in model.named_modules() if layer is model.get_input_embeddings())
    for key, weights in peft.load_peft_weights(source.name, "cpu", revision=source.revision).items():
        if key.endswith((f"{embedding}.weight", f"{embedding}.base_layer.weight")):
            model.resize_token_embeddings(len(weights), mean_resizing=False)
    adapted = peft.PeftModel(model, settings)
    report = adapted.load_adapter(source.name, "default", torch_device="cpu", revision=source.revision)
    if unfit := [*report.missing_keys, *report.unexpected_keys]:
        raise ValueError(f"They do not fit the base model at weights such as {min(unfit)}")
    return adapted.eval()


@torch.no_grad()
def merged(adapted: Any, name: str) -> Any:
    """Turn a peft model into a plain one that gives the same logits.

    It is in float32, since most of an adapter's update is smaller than a step of bfloat16.
    """
    model = adapted.float().get_base_model()
    tokens = torch.arange(4, device=model.device)[None]
    expected = model(tokens, use_cache=False).logits
    was_tied = _untie(model)
    with warnings.catch_warnings(action="ignore"):
        model = adapted.merge_and_unload()
    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    if is_tied := was_tied and torch.equal(inputs.weight, outputs.weight):
        outputs.weight = inputs.weight
    for settings in (model.config, model.config.get_text_config()):
        settings.tie_word_embeddings, settings.dtype = is_tied, torch.float32
    if not torch.allclose(model(tokens, use_cache=False).logits, expected, rtol=0.01, atol=0.01):
        raise UserError(
            f"Merging the adapters of {name} into its weights would change its answers. Use LoRA adapters on "
            "linear layers."
        )
    return model.requires_grad_(True)


def _untie(model: Any) -> bool:
    """Give the output layer its own weights, or an adapter on it would be merged into the embedding too."""
    embedded, was_tied = {id(p) for p in model.get_input_embeddings().parameters()}, False
    for layer in model.get_output_embeddings().modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            if id(weight) in embedded:
                setattr(layer, name, nn.Parameter(weight.clone()))
                was_tied = True
    return was_tied
