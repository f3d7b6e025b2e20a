import torch

from dingen.train.learner import Optimiser


def test_it_takes_each_steps_rate_and_resumes_also_where_a_parameter_has_had_no_gradient():
    weights = [torch.ones(2, requires_grad=True), torch.ones(1, requires_grad=True)]
    first, second = Optimiser(weights, 0.5), Optimiser(weights, 0.5)
    weights[0].grad = torch.tensor([3.0, -3.0])
    first.step(0.1)
    # Decay takes 0.05, and Adam's first step is the rate times the gradient's sign.
    torch.testing.assert_close(torch.cat(weights), torch.tensor([0.85, 1.05, 1.0]))
    second.load_state_dict(first.state_dict())
    weights[0].grad, weights[1].grad = torch.zeros(2), torch.ones(1)
    second.step(0.2)
    # With no new gradient, the moments give (0.09 / 0.19) / sqrt(0.000999 / 0.001999) = 0.67006.
    expected = [0.765 - 0.134012, 0.945 + 0.134012, 0.7]
    torch.testing.assert_close(torch.cat(weights), torch.tensor(expected))
