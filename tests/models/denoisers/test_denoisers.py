"""One contract for every registered denoiser."""

import pytest
import torch
from torch.testing import assert_close

import dingen

DENOISERS = [
    name
    for name in dingen.MODEL_REGISTRY.names()
    if issubclass(dingen.MODEL_REGISTRY.get(name), dingen.Denoiser)
]


def build(name, shape):
    component = dingen.MODEL_REGISTRY.get(name)
    return component(component.Config(width=16), shape, 2)


@pytest.mark.parametrize("name", DENOISERS)
@pytest.mark.parametrize("shape", [(5,), (1, 3), (4, 3), (7, 3), (6, 2, 2)])
def test_any_shape_works_and_every_input_and_weight_matters(name, shape):
    model = build(name, shape)
    noised, times, condition, kept = (
        torch.randn(3, *shape),
        torch.rand(3),
        torch.randn(3, 2),
        torch.tensor([True, True, False]),
    )
    output = model(noised, times, condition, kept)
    assert output.shape == noised.shape
    assert_close(model(noised[:1], times[:1], condition[:1], kept[:1]), output[:1], atol=1e-4, rtol=0)

    def changed(*inputs):
        return (model(*inputs, kept) != output).flatten(1).any(1).tolist()

    assert changed(noised + 1, times, condition) == changed(noised, times / 2, condition) == [True] * 3
    assert changed(noised, times, condition + 1) == [True, True, False]
    output.square().sum().backward()
    assert [key for key, parameter in model.named_parameters() if parameter.grad is None] == []


@pytest.mark.parametrize("name", DENOISERS)
def test_it_learns_to_generate_what_its_condition_asks_for(name):
    model = build(name, (2, 1))
    diffusion = dingen.Diffusion(dingen.DiffusionConfig(sampling_steps=5))
    optimiser, conditions = torch.optim.Adam(model.parameters(), 3e-3), torch.eye(2).repeat(8, 1)
    clean = torch.tensor([[1.0, -1.0], [0.0, 0.5]]).repeat(8, 1)[..., None]
    for _ in range(120):
        optimiser.zero_grad()
        diffusion.squared_errors(model, clean, conditions).mean().backward()
        optimiser.step()
    samples = diffusion.sample(model, torch.randn(6, 16, 2, 1), dingen.Request(conditions))
    assert (samples - clean).abs().mean() < 0.1
