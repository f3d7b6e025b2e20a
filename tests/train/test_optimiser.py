import torch

from dingen.train.optimiser import AdamW


def test_it_steps_as_torchs_own_does_also_when_a_gradient_is_missing():
    ours = [torch.randn(3, 2, requires_grad=True), torch.randn(4, requires_grad=True)]
    theirs = [parameter.detach().clone().requires_grad_() for parameter in ours]
    optimiser, reference = AdamW(ours, 0.1), torch.optim.AdamW(theirs, 0.05, weight_decay=0.1, foreach=False)
    for present in ([0, 1], [1], [], [0, 1], [0]):
        for index, (one, other) in enumerate(zip(ours, theirs, strict=True)):
            one.grad = other.grad = torch.randn_like(one) if index in present else None
        optimiser.step(0.05)
        reference.step()
        torch.testing.assert_close(ours, theirs)
