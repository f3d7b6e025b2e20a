import numpy as np
import pytest
import torch
from torch import distributions, nn
from torch.testing import assert_close

import dingen
from dingen.models import layers
from dingen.models.heads import MixtureHead, SquaredErrorHead, squashed_gaussian
from dingen.models.scalers import ActionScaler, Standardizer
from dingen.models.transformer import Block, causal_bias


@pytest.mark.parametrize(("inputs", "width"), [(256, 256), (8, 2048)])
def test_a_gradient_penalty_has_the_gradient_that_torchs_linear_gives(inputs, width):
    rows, found = torch.randn(256, inputs, requires_grad=True), []
    for linear in (layers.Linear, nn.Linear):
        torch.manual_seed(1)
        network = nn.Sequential(linear(inputs, width), nn.Tanh(), linear(width, 1))
        (slopes,) = torch.autograd.grad(network(rows).sum(), rows, create_graph=True)
        penalty = (slopes.norm(dim=1) - 1).square().mean()
        found.append(torch.autograd.grad(penalty, [network[0].weight, network[0].bias, network[2].weight]))
    assert_close(*found)


def test_the_second_derivatives_of_the_layers_match_finite_differences():
    network = nn.Sequential(layers.Linear(2, 64), layers.ReLU(), layers.Dropout(0.5), layers.Linear(64, 1))

    def outputs(rows, weight):
        torch.manual_seed(1)
        return torch.func.functional_call(network.double(), {"0.weight": weight}, rows).tanh()

    point = [torch.randn(count, 2, dtype=torch.float64, requires_grad=True) for count in (3, 64)]
    assert torch.autograd.gradgradcheck(outputs, point, fast_mode=True)


@pytest.mark.parametrize("rate", [0.1, 0.75])
def test_dropout_drops_independently_at_its_rate_and_keeps_the_mean(rate):
    dropout, ones = layers.Dropout(rate), torch.ones(100_001, 4)
    dropped = (dropout(ones) == 0).float()
    assert dropped.mean(0).tolist() == pytest.approx([rate] * 4, abs=0.005)
    assert_close(dropped.T.corrcoef(), torch.eye(4), atol=0.015, rtol=0)
    assert dropout(ones).unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-4)
    assert torch.equal(dropout.eval()(ones), ones)


@pytest.mark.parametrize("training", [True, False])
def test_the_block_equals_torchs_pre_norm_layer(training):
    block = Block(8, 2, 32, "relu", 0.0).train(training)
    reference = nn.TransformerEncoderLayer(8, 2, 32, 0.0, batch_first=True, norm_first=True)
    reference.self_attn.in_proj_weight.data = torch.cat([block.query.weight, block.key_value.weight])
    reference.self_attn.in_proj_bias.data = torch.cat([block.query.bias, block.key_value.bias])
    reference.self_attn.out_proj, reference.linear1, reference.linear2 = (
        block.attention_out,
        block.mlp[0],
        block.mlp[2],
    )
    tokens, real = torch.randn(2, 6, 8), torch.tensor([[True] * 6, [True, False, False, True, True, True]])
    expected = reference(tokens, torch.ones(6, 6).triu(1).bool(), src_key_padding_mask=~real)
    outputs, keys_values = block(tokens, causal_bias(real, 6))
    assert_close(outputs[real], expected[real])
    later, _ = block(tokens[:, 3:], causal_bias(real, 3), past=keys_values[:, :3], keep=slice(0, None, 2))
    assert_close(later, expected[:, 3::2])


def test_squared_error_by_hand():
    head = SquaredErrorHead(1, 2)
    head.linear.weight.data.zero_()
    head.linear.bias.data = torch.tensor([0.5, 0.0]).atanh()
    assert head.loss(torch.zeros(1, 1), torch.tensor([[1.0, -0.1]])).item() == pytest.approx(
        (0.25 + 0.01) / 2
    )


def test_the_mixtures_loss_is_torchs_negative_log_likelihood():
    head, features, actions = MixtureHead(5, 3, 4, 0.05), torch.randn(7, 5), torch.rand(7, 3)
    log_weights, means, stds = head.mixture(features)
    components = distributions.Independent(distributions.Normal(means, stds), 1)
    mixture = distributions.MixtureSameFamily(distributions.Categorical(logits=log_weights), components)
    assert_close(head.loss(features, actions), -mixture.log_prob(actions) / 3)


def test_the_mixture_takes_the_commoner_action_where_a_squared_error_takes_the_mean():
    actions, features = torch.tensor([[0.8]] * 7 + [[-0.8]] * 3), torch.ones(10, 1)
    for head, expected in ((MixtureHead(1, 1, 4, 0.05), 0.8), (SquaredErrorHead(1, 1), 0.32)):
        optimiser = torch.optim.Adam(head.parameters(), 0.03)
        for _ in range(400):
            optimiser.zero_grad()
            head.loss(features, actions).mean().backward()
            optimiser.step()
        assert head.act(features[:1]).item() == pytest.approx(expected, abs=0.03)


def test_the_squashed_gaussian_agrees_with_torch_and_stays_finite():
    outputs, noise = torch.randn(9, 4).double() / 2, torch.randn(9, 2).double()
    actions, log_density = squashed_gaussian(outputs, noise)
    normal = distributions.Normal(outputs[:, :2], outputs[:, 2:].exp())
    expected = distributions.TransformedDistribution(normal, distributions.TanhTransform()).log_prob(actions)
    assert_close(log_density, expected.sum(-1))
    assert squashed_gaussian(torch.full((1, 4), 50.0), torch.ones(1, 2))[1].isfinite()


def test_a_constant_column_is_not_blown_up():
    scaler = Standardizer((3,))
    scaler.fit(np.array([[1, 0, 0.7], [5, 0, 0.7]], dtype=np.float32))
    raw = torch.tensor([7, 1e-4, 0.7])
    assert scaler(raw).tolist() == pytest.approx([2, 1e-4, 0])
    assert_close(scaler.restore(scaler(raw)), raw)


def test_actions_map_to_the_unit_range_and_back():
    scaler = ActionScaler(dingen.Spec((1,), (0.0, -2.0), (10.0, 2.0), 5))
    assert scaler(torch.tensor([7.5, -9.0])).tolist() == [0.5, -1.0]
    assert scaler.restore(torch.tensor([0.5, 3.0])).tolist() == [7.5, 2.0]


def test_boolean_action_bounds_are_taken_as_numbers():
    scaler = ActionScaler(dingen.Spec((1,), (False, False), (True, True), 5))
    assert scaler(torch.tensor([0.0, 1.0])).tolist() == [-1.0, 1.0]
