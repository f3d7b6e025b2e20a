"""What goes into a language model from its folder, and what comes out in its export."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import dingen
from dingen.run.export import export_folder
from tests.support.language import group_collector, long_rope, write_tiny_model

IDS = torch.tensor([[2, 8, 3, 7, 6]])


def loaded(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def write_adapter(base, folder="adapter", tokens=None, **settings):
    """Return the logits that peft gives with it."""
    import peft

    model = loaded(base)
    model.resize_token_embeddings(tokens, mean_resizing=False)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, **{"target_modules": ["v_proj"]} | settings))
    disturb(adapted, 0.1)
    adapted.save_pretrained(folder, save_embedding_layers=bool(tokens))
    return adapted.eval()(IDS).logits


def disturb(model, spread):
    for parameter in model.parameters():
        parameter.data += parameter.requires_grad * spread * torch.randn_like(parameter)


def change(file, **settings):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | settings))


@pytest.mark.filterwarnings("ignore:.*(tie|tied).*")
@pytest.mark.parametrize(
    ("beside", "adapter", "settings"),
    [
        (False, {}, {}),
        (True, {"use_dora": True}, {"lora": {}}),
        (False, {"target_modules": ["lm_head"]}, {"lora": {}, "dtype": "bfloat16"}),
        (True, {"modules_to_save": ["lm_head"]}, {"train_embeddings": False}),
        (False, {"tokens": 12}, {"lora": {"targets": ["lm_head"]}}),
    ],
)
def test_the_adapters_in_a_folder_are_trained_from_and_exported(beside, adapter, settings):
    base = write_tiny_model(Path("base"), tie_word_embeddings=True)
    expected = write_adapter(base, **adapter)
    if beside:
        shutil.copytree(base, "adapter", dirs_exist_ok=True)
        shutil.rmtree(base)
    policy = group_collector("adapter", model=settings).policy
    torch.testing.assert_close(policy.model.model(IDS).logits, expected, rtol=1e-4, atol=1e-4)
    disturb(policy, 0.05)
    trained = policy.model.model(IDS).logits
    assert (trained - expected).abs().max() > 0.01
    export_folder(policy.save_folder, Path("export"))
    torch.testing.assert_close(loaded("export")(IDS).logits, trained, rtol=1e-4, atol=1e-4)
    assert not list(Path("export").glob("adapter*"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"base_model_name_or_path": None}, "no base model for them. Set base_model_name_or_path in"),
        ({"base_model_name_or_path": "adapter"}, "no base model for them"),
        (
            {"base_model_name_or_path": "/no/such"},
            "Cannot load the base model '/no/such'.*adapter_config.json",
        ),
        ({"target_modules": ["q_proj"]}, "do not fit the base model at weights such as"),
        ({"r": 3}, "Cannot load the adapters in .*size mismatch"),
        ("adapter_config.json", "need both"),
        ("adapter_model.safetensors", "need both"),
    ],
)
def test_adapters_that_cannot_be_used_are_refused(settings, message, tiny_model):
    write_adapter(tiny_model)
    if isinstance(settings, str):
        Path("adapter", settings).unlink()
    else:
        change("adapter/adapter_config.json", **settings)
    with pytest.raises(dingen.UserError, match=message):
        group_collector("adapter")


@pytest.mark.parametrize(
    ("architecture", "settings", "template"),
    [("llama", {}, None), ("llama", long_rope(7), ""), ("phi3", long_rope(7), None)],
)
def test_generate_gives_the_scored_answers_from_an_export(architecture, settings, template):
    import transformers

    model = write_tiny_model(Path("model"), architecture, initializer_range=0.3, **settings)
    change(model / "generation_config.json", do_sample=True, repetition_penalty=3.0, suppress_tokens=[2])
    policy = group_collector(
        model, stop=["3", "b", " "], max_new_tokens=6, model={"chat_template": template}
    ).policy
    texts = ["a", "b1", "ab2", "0 b3", "bb", "2a.1b", "1", "aaa0"]
    kept = policy.generate([dingen.Prompt(text) for text in texts], [0] * len(texts), 1, greedy=1).kept
    scored = [ids[mask].tolist() for ids, mask in zip(kept["ids"], kept["mask"], strict=True)]
    assert any(len(row) < 6 and row[-1] in (5, 6, 9) for row in scored)
    assert max(map(len, scored)) == 6
    export_folder(policy.save_folder, Path("export"))
    model, tokenizer = loaded("export"), transformers.AutoTokenizer.from_pretrained("export")
    assert (bool(tokenizer.chat_template), tokenizer.padding_side) == (template is None, "left")
    for text, expected in zip(texts, scored, strict=True):
        asked = tokenizer(f"{text}. " if template is None else text, return_tensors="pt")
        assert model.generate(**asked)[0, asked["input_ids"].shape[1] :].tolist() == expected


def test_an_update_that_is_too_small_for_bfloat16_is_exported_whole(tiny_model):
    policy = group_collector(tiny_model, model={"dtype": "bfloat16", "lora": {}}).policy
    disturb(policy, 1e-4)
    layer = policy.model.plain.model.layers[0].mlp.up_proj
    export_folder(policy.save_folder, Path("export"))
    found = loaded("export").model.layers[0].mlp.up_proj.weight - layer.base_layer.weight
    update = 2 * layer.lora_B["default"].weight @ layer.lora_A["default"].weight
    assert (found - update).norm() < 1e-3 * update.norm()
