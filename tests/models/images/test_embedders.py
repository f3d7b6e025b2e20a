import numpy as np
import pytest
import torch

import dingen
from dingen.models.images.vision import FrozenVision
from dingen.models.language.causal_lm import CausalLM
from dingen.models.pretrained import Pretrained
from tests.support.images import CLIP_TEXT, LAYERS, T5, TOKENS, tiny_t5, write_network, write_tokenizer
from tests.support.language import write_tiny_model


def embedder(kind, classes=(), **settings):
    component = dingen.EMBEDDER_REGISTRY.get(kind)
    return component(component.Config(type=kind, **settings), classes)


def test_a_label_is_one_hot_and_the_empty_prompt_is_a_class_of_its_own():
    labels = embedder("label", ["cat", "dog"])
    assert labels(["dog", ""]).pooled.tolist() == [[0, 1, 0], [0, 0, 1]]
    with pytest.raises(dingen.UserError, match="Did you mean 'dog'"):
        labels(["dogs"])


def test_t5_gives_the_states_of_the_unpadded_text_and_warns_of_one_that_it_cuts(caplog):
    t5 = embedder("t5", name=tiny_t5(), max_tokens=4)
    tokens, mask, pooled = t5(["a bar", "", "a thin tall wide bar"])
    assert (mask.sum(1).tolist(), pooled.shape, tokens.requires_grad) == ([3, 1, 4], (3, 0), False)
    torch.testing.assert_close(tokens[0, :3], t5.encoder.network(torch.tensor([[6, 7, 3]]))[0][0])
    assert tokens[1, 0].any()
    t5.check(["a bar", "a thin tall wide bar"])
    assert "1 prompts, such as 'a thin tall wide bar', are cut" in caplog.text


def test_a_text_embedders_cache_key_follows_its_weights_and_settings_alone():
    first = embedder("t5", name=tiny_t5())
    key = first.cache_key
    first(["a bar"])
    assert first.cache_key == key == embedder("t5", name="t5").cache_key
    assert embedder("t5", name="t5", max_tokens=9).cache_key != key
    assert embedder("t5", name=tiny_t5(seed=1)).cache_key != key


def test_sd3_joins_two_clips_along_the_width_and_t5_along_the_length():
    for ending, class_name, settings in (
        ("", "CLIPTextModelWithProjection", CLIP_TEXT | {"projection_dim": 5}),
        ("_2", "CLIPTextModelWithProjection", CLIP_TEXT | {"hidden_size": 24, "projection_dim": 7}),
        ("_3", "T5EncoderModel", T5),
    ):
        write_tokenizer(f"sd3/tokenizer{ending}")
        write_network(f"sd3/text_encoder{ending}", class_name, **settings)
    sd3 = embedder("sd3", name="sd3", max_tokens=4)
    tokens, mask, pooled = sd3(["a bar"])
    ids = torch.tensor([[6, 7, 3]])
    small, large = (own.network(ids, output_hidden_states=True) for own in (sd3.small_clip, sd3.large_clip))
    assert mask.tolist() == [[True] * 3 + [False] * 3 + [True] * 3 + [False]]
    clip = torch.cat([small.hidden_states[-2], large.hidden_states[-2], torch.zeros(1, 3, 8)], dim=-1)
    torch.testing.assert_close(tokens[mask], torch.cat([clip[0], sd3.encoder.network(ids)[0][0]]))
    torch.testing.assert_close(pooled, torch.cat([small.text_embeds, large.text_embeds], dim=1))


@pytest.mark.parametrize("sees_images", [False, True])
def test_qwen_cuts_the_templates_start_from_tokens_and_mask(sees_images):
    text = LAYERS | TOKENS | {"num_key_value_heads": 1, "head_dim": 8}
    write_tokenizer("qwen", ends=False)
    if sees_images:
        rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
        vision = {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 16,
        }
        write_network(
            "qwen", "Qwen3VLForConditionalGeneration", text_config=text | rope, vision_config=vision
        )
    else:
        write_network("qwen", "Qwen3ForCausalLM", **text)
    qwen = embedder("qwen", name="qwen", system="draw", max_tokens=3)
    tokens, mask, pooled = qwen(["a bar", ""])
    assert (mask.sum(1).tolist(), mask.shape[1], pooled.shape[1]) == ([5, 3], 6, 0)
    turns = [{"role": "system", "content": "draw"}, {"role": "user", "content": "a bar"}]
    chat = qwen.encoder.tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    torch.testing.assert_close(tokens[0, :5], qwen.encoder.network(chat["input_ids"])[0][0, -5:])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"texts": ["a"], "tokens": np.ones((1, 2, 3))}, "no embedding of the empty prompt"),
        ({"texts": ["", "a"], "tokens": np.ones((1, 2, 3))}, "do not fit"),
        ({"texts": [""], "tokens": np.full((1, 2, 3), np.nan)}, "NaN"),
        ({"texts": np.array([""], object), "tokens": np.ones((1, 2, 3))}, "Cannot read"),
        ({"tokens": np.ones((1, 2, 3))}, "lacks `texts`"),
    ],
)
def test_a_faulty_file_of_embeddings_is_explained(arrays, message):
    np.savez("stored.npz", **arrays)
    with pytest.raises(dingen.UserError, match=message):
        embedder("precomputed", path="stored.npz")


def test_a_language_models_cache_is_read_without_a_deprecation_warning(monkeypatch):
    name, warnings = write_tiny_model("model"), []
    monkeypatch.setattr("logging.Logger.warning_once", lambda _, text, *others: warnings.append(text))
    CausalLM(CausalLM.Config(type="causal_lm", name=name))
    assert warnings == []


def test_the_logit_cap_of_a_model_that_also_takes_images_is_followed():
    import transformers

    if not hasattr(transformers, "Gemma4Config"):
        pytest.skip("needs a transformers that has Gemma 4")
    text = {"vocab_size": 10, "vocab_size_per_layer_input": 10, "hidden_size_per_layer_input": 4}
    text |= {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "initializer_range": 0.5}
    config = transformers.Gemma4Config(text_config=text | {"final_logit_softcapping": 0.5})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(write_tiny_model("model"))
    model = CausalLM(CausalLM.Config(type="causal_lm", name="model"))
    assert model.logits(torch.full((1, 32), 100.0)).abs().max() == 0.5


def test_a_vision_tower_that_is_a_plain_module_is_accepted(monkeypatch):
    clip = torch.nn.ModuleDict({"vision_model": torch.nn.Linear(1, 1)})
    monkeypatch.setattr(Pretrained, "network", lambda *_, **__: clip)
    monkeypatch.setattr(Pretrained, "image_settings", lambda _: {})
    assert FrozenVision(Pretrained("clip", "key", "encoder")).network is clip.vision_model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name"), [("t5", "google-t5/t5-small"), ("qwen", "HuggingFaceTB/SmolLM2-135M-Instruct")]
)
def test_published_weights_put_like_prompts_together_whatever_the_padding(kind, name):
    """`qwen` takes any chat model."""
    texts = ["a photo of a small dog", "a picture of a little puppy", "quarterly tax revenue by region"]
    with torch.no_grad():
        short, long = (embedder(kind, name=name, max_tokens=length)(texts) for length in (12, 40))
    torch.testing.assert_close(short.tokens[short.mask], long.tokens[long.mask], rtol=1e-3, atol=1e-3)
    dog, puppy, tax = torch.nn.functional.normalize(short.tokens.sum(1))
    assert dog @ puppy > max(dog @ tax, puppy @ tax)
