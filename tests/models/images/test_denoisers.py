import pytest
import torch
from hypothesis import given, strategies as st

import dingen
from dingen import Embedded
from dingen.models.images.patches import Patches
from dingen.models.transformer import Block, Modulation
from tests.support.images import fill_zeros

every_denoiser = pytest.mark.parametrize("name", ["dit", "ddt", "mmdit"])


def denoiser(name, shape, condition, **settings):
    component = dingen.MODEL_REGISTRY.get(name)
    return component(component.Config(**{"width": 16, "layers": 2, "heads": 2} | settings), shape, condition)


def text(lengths=(3, 1), width=4):
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    return Embedded(torch.randn(len(lengths), width, 5), mask, torch.zeros(len(lengths), 0))


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 4))
def test_patches_join_to_the_image_that_they_were_cut_from(height, width, side):
    patches, images = Patches((2, height, width), side), torch.randn(3, 2, height, width)
    assert torch.equal(patches.join(patches.cut(images)), images)


def test_a_patch_is_a_square_of_neighbours():
    tokens = Patches((1, 2, 4), 2).cut(torch.arange(8.0).view(1, 1, 2, 4))
    assert tokens.tolist() == [[[0, 1, 4, 5], [2, 3, 6, 7]]]


def test_a_modulated_block_follows_the_formula():
    block, tokens, (a, b, c, d, e, f) = (
        Block(8, 1, 16, "gelu", 0.0),
        torch.randn(2, 3, 8),
        torch.randn(6, 2, 1, 8),
    )
    normed = block.attention_norm(tokens) * (1 + b) + a
    keys, values = block.key_value(normed).chunk(2, -1)
    middle = tokens + c * block.attention_out((block.query(normed) @ keys.mT / 8**0.5).softmax(-1) @ values)
    expected = middle + f * block.mlp(block.mlp_norm(middle) * (1 + e) + d)
    torch.testing.assert_close(block(tokens, modulation=Modulation(a, b, c, d, e, f))[0], expected)


@every_denoiser
def test_a_fresh_denoiser_gives_zeros_of_any_shape(name):
    noised = torch.randn(2, 3, 5, 7)
    assert torch.equal(denoiser(name, (3, 5, 7), text())(noised, torch.rand(2), text()), noised * 0)


@every_denoiser
def test_real_tokens_count_and_masked_ones_do_not(name):
    condition, inputs = text(), (torch.randn(2, 1, 4, 4), torch.rand(2))
    network = fill_zeros(denoiser(name, (1, 4, 4), condition))
    padded = text(width=7)
    padded.tokens[padded.mask] = condition.tokens[condition.mask]
    torch.testing.assert_close(network(*inputs, padded), network(*inputs, condition))
    assert not torch.allclose(network(*inputs, text()), network(*inputs, condition), atol=1e-4)


def test_mmdit_attends_to_single_tokens_where_dit_sees_their_mean():
    condition, inputs = text((4,)), (torch.randn(1, 1, 4, 4), torch.rand(1))
    same_mean = condition._replace(tokens=condition.tokens.mean(1, keepdim=True).expand(-1, 4, -1))
    for name, is_same in (("dit", True), ("mmdit", False)):
        network = fill_zeros(denoiser(name, (1, 4, 4), condition))
        assert torch.allclose(network(*inputs, condition), network(*inputs, same_mean), atol=1e-6) == is_same


@pytest.mark.parametrize(("name", "is_below"), [("dit", False), ("ddt", True)])
def test_only_a_wide_head_gets_below_the_floor_of_a_narrow_network(name, is_below):
    """A width of 8 spans 8 of a token's 32 directions, which leaves 24 / 32 of the noise."""
    condition, image = text((1,) * 16), torch.randn(32, 2, 2).expand(16, -1, -1, -1)
    network = denoiser(name, (32, 2, 2), condition, width=8, layers=1)
    flow = dingen.Diffusion(dingen.DiffusionConfig(process={"type": "flow"}))
    optimiser, losses = torch.optim.Adam(network.parameters(), 1e-2), []
    for _ in range(200):
        loss = flow.squared_errors(lambda x, t, *_: network(x, t, condition), image, image).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert (sum(losses[-30:]) / 30 < 24 / 32) == is_below
