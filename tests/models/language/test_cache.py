import torch

from dingen.models.language.causal_lm import CausalLM
from dingen.models.language.decoding import left_padded, sample_responses, score_responses


def test_long_responses_that_branch_and_end_apart_have_the_probabilities_of_a_plain_pass(
    tiny_model, monkeypatch
):
    model = CausalLM(CausalLM.Config(type="causal_lm", name=str(tiny_model)))
    monkeypatch.setattr("dingen.models.language.cache._ROOM", 3)
    prompts, stops = left_padded([[2, 3, 4], [5]], 3, torch.device("cpu")), torch.tensor([0])
    responses, sampled = sample_responses(model, prompts, torch.rand(2, 4, 40), 1.0, stops)
    assert len(set(responses.mask.sum(-1).flatten().tolist())) > 4
    model.most_tree_nodes, model.trains_through_cache = 0, False
    torch.testing.assert_close(sampled, score_responses(model, prompts, responses, 1.0), atol=1e-5, rtol=0)
