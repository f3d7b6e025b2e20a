"""The three forms of retention, and the layer around them."""

import pytest
import torch
from hypothesis import given, strategies as st

from dingen.models.sequence.retention import Past, chunkwise, head_decays, parallel, recurrent, step_weights
from dingen.models.sequence.sable_network import MultiScaleRetention


def test_the_decays_and_the_weights_of_steps_by_hand():
    assert head_decays(1, 0.8).tolist() == pytest.approx([0.775])
    assert head_decays(4, 1.0).tolist() == pytest.approx([0.96875, 0.98760, 0.99508, 0.99805], abs=1e-5)
    within, incoming = step_weights(Past(torch.tensor([0.5]), torch.tensor([[False, False, True]])))
    assert (within[0, 0].tolist(), incoming[0, 0].tolist()) == (
        [[1, 0, 0], [0.5, 1, 0], [0, 0, 1]],
        [0.5, 0.25, 0],
    )


def test_a_long_sequence_with_a_quick_decay_stays_finite():
    assert step_weights(Past(torch.tensor([0.1]), torch.zeros(1, 200, dtype=torch.bool)))[0].isfinite().all()


def step_by_step(tokens, state, past, agents, causal):
    outputs = []
    for step, starts in enumerate(past.starts.T):
        state = state * past.decays[:, None, None] * ~starts[:, None, None, None]
        for first in range(step * agents, (step + 1) * agents, 1 if causal else agents):
            output, state = recurrent(*tokens[..., first : first + (1 if causal else agents), :], state)
            outputs.append(output)
    return torch.cat(outputs, 2), state


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("agents", [1, 3])
def test_the_three_forms_agree_for_every_chunk_size_across_episode_ends(causal, agents):
    """The sequences restart at no step, the first, a middle one, the last, and at several."""
    starts = torch.tensor([[0, 0, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1], [1, 1, 0, 1]]).bool()
    past = Past(torch.tensor([0.5, 0.9]).double(), starts)
    tokens, state = torch.randn(3, 5, 2, 4 * agents, 3).double(), torch.randn(5, 2, 3, 3).double()
    expected = step_by_step(tokens, state, past, agents, causal)
    for size in range(1, 4 * agents + 2):
        torch.testing.assert_close(chunkwise(*tokens, state, past, causal, size), expected)
    torch.testing.assert_close(
        parallel(*tokens, step_weights(past)[0], causal),
        step_by_step(tokens, 0 * state, past, agents, causal)[0],
    )


@given(st.integers(1, 9), st.integers(1, 10), st.booleans())
def test_within_one_step_chunks_of_agents_change_nothing(agents, size, causal):
    queries, keys, values = torch.randn(3, 2, 2, agents, 3).double()
    seen = torch.ones(agents, agents).tril() if causal else 1.0
    expected = (torch.einsum("bhnd,bhmd->bhnm", queries, keys) * seen) @ values
    torch.testing.assert_close(chunkwise(queries, keys, values, None, None, causal, size)[0], expected)


def test_each_head_of_each_token_is_normalised_alone():
    layer, tokens, retained = MultiScaleRetention(16, 4, 0), torch.randn(2, 3, 16), torch.randn(2, 4, 3, 4)
    layer.output = torch.nn.Identity()
    spread, mean = torch.std_mean(retained, -1, correction=0, keepdim=True)
    normalised = ((retained - mean) / (spread.square() + 1e-6).sqrt()).transpose(1, 2).flatten(2)
    gate = torch.nn.functional.silu(tokens @ layer.key_value_gate.weight[32:].T)
    torch.testing.assert_close(
        layer(torch.randn(2, 3, 16), tokens, None, lambda *_: retained), gate * normalised
    )
