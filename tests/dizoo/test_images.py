from pathlib import Path

import pytest
import torch

import dingen
from dingen.modes.launch import plan
from dizoo.images.config import digits_flow
from dizoo.images.rewards import BoldStrokes
from tests.support.images import tiny_encoder, tiny_t5, write_bars

LITTLE = {"evaluator": {"samples": 10, "shown": 1}, "policy.diffusion.sampling_steps": 2}
needs_fashion = pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").exists(), reason="dataset-fashion-mnist is not installed"
)


def test_boldness_runs_from_a_quarter_of_the_area_to_a_half():
    images = torch.tensor([0.1, 0.375, 0.9]).view(3, 1, 1, 1)
    assert BoldStrokes(BoldStrokes.Config())(dingen.Responses([], list(images))) == [0, 0.5, 1]


def test_the_digits_are_pretrained_once_whatever_the_reward(monkeypatch, cache):
    monkeypatch.setitem(digits_flow.main_config, "evaluator", LITTLE["evaluator"])
    monkeypatch.setitem(digits_flow.main_config.pipeline, "train_iter", 2)
    for rewards in ({}, {"compressibility": {}}):
        overrides = LITTLE | {"env.rewards": rewards, "dataset.limit": 100}
        assert (
            dingen.serial_pipeline("digits_flow_grpo", overrides=overrides, train_iter=1).status == "finished"
        )
    assert len(list(cache.glob("pretrained/digits_flow-*/result.json"))) == 1


@pytest.mark.parametrize("name", ["fashion_rae", "fashion_t5", "imagenet_rae_paper"])
def test_a_config_runs_on_tiny_stand_ins(name):
    overrides = LITTLE | {"dataset.path": write_bars(), "policy.learn.batch_size": 4}
    small = {"width": 32, "layers": 1}
    if "rae" in name:
        overrides |= {"policy.autoencoder": {"encoder": tiny_encoder(), "encoder_size": 8, **small}}
    else:
        overrides |= {"policy.embedder.name": tiny_t5()}
    if name == "imagenet_rae_paper":
        overrides |= {"dataset.size": 8, "policy.model": small | {"head_width": 32}}
        overrides |= {"evaluator.classifier": None, "evaluator.features": None}
    else:
        overrides |= {"dataset.class_names": ["tall", "wide"]}
    assert dingen.serial_pipeline(name, overrides=overrides, train_iter=3).status == "finished"


def test_the_imagenet_generator_has_the_papers_size_and_shift():
    settings = plan("serial_pipeline", "imagenet_rae_paper", [], {}, None, False)[0].config.policy
    with torch.device("meta"):
        null = dingen.Embedded(torch.zeros(1, 1, 1001), torch.zeros(1, 1), torch.zeros(1, 1001))
        network = dingen.MODEL_REGISTRY.build(settings.model, (768, 16, 16), null)
    assert sum(parameter.numel() for parameter in network.parameters()) == pytest.approx(839e6, rel=0.05)
    assert (768 * 256 / settings.shift_base) ** 0.5 == pytest.approx(6.93, abs=0.01)


@pytest.mark.slow
def test_digits_are_drawn_as_asked_and_then_in_bold():
    assert dingen.serial_pipeline("digits_flow").score >= 0.9
    result = dingen.serial_pipeline("digits_flow_grpo")
    assert result.score >= result.initial_score + 0.3
    assert result.table[0]["class accuracy"] >= 0.85


@pytest.mark.slow
@needs_fashion
def test_garments_are_reconstructed_and_drawn_as_asked():
    result = dingen.serial_pipeline("fashion_rae")
    assert result.table[-1]["PSNR"] >= 20
    assert result.score >= 0.9
