"""Linear networks and a tiny batch, on which losses can be worked out by hand."""

import torch

import dingen

LINEAR = {"hidden_sizes": []}
CHOICE = dingen.Spec((2,), (1.0,), (3.0,), 12, discrete=True)
# The toy's actions span -2 to 2, so these scale to 0.5 and -0.5.
BATCH = {
    "observations": torch.ones(2, 2),
    "next_observations": torch.ones(2, 2),
    "actions": torch.tensor([[1.0], [-1.0]]),
    "rewards": torch.tensor([1.0, 2.0]),
    "terminated": torch.tensor([False, True]),
}


def fix(network, bias, last_weight=0.0):
    """Make a linear network give `bias`, plus `last_weight` times its last input."""
    layer = network.layers[0]
    layer.weight.data.zero_()[:, -1] = last_weight
    layer.bias.data[:] = torch.tensor(bias)


def fix_critics(policy):
    """The critics give 3 and 5, and their targets 20 and 10, plus 4 times the action's last entry."""
    for critic, bias in zip([*policy.critics, *policy.target_critics], (3.0, 5.0, 20.0, 10.0), strict=True):
        fix(critic, [bias], last_weight=4.0)
    return policy


def mean(loss):
    return (loss.total / loss.count).item()
