"""A stand-in for the capture of a CUDA graph."""

import torch
from torch.utils._pytree import tree_leaves


def rerun(after=lambda outputs: None):
    """Return a `capture` whose replay does the work again into the same tensors, and then calls `after`."""

    def capture(work):
        outputs = work()

        def replay():
            for fixed, new in zip(tree_leaves(outputs), tree_leaves(work()), strict=True):
                if isinstance(fixed, torch.Tensor):
                    fixed.detach().copy_(new)
            after(outputs)

        return replay, outputs

    return capture
