"""d3rlpy's side of fqe.py, which runs it in another environment on logs and an exported policy."""

import sys
from types import SimpleNamespace

import d3rlpy
import h5py
import numpy as np
import torch
from d3rlpy.dataset import TransitionMiniBatch

# It copies its target once in 100 updates, so these carry value back 200 steps.
_UPDATES = 20_000


def estimate(logs: str, exported: str, discount: float, seed: int) -> float:
    """Fit with d3rlpy's defaults, on standardised observations and rewards of size 1, which help it."""
    d3rlpy.seed(seed)
    # Adam's moments of dead units decay to denormal numbers, which are slow.
    torch.set_flush_denormal(True)
    with h5py.File(logs) as file:
        seen, actions, rewards, terminals, timeouts = (
            file[key][:] for key in ("observations", "actions", "rewards", "terminals", "timeouts")
        )
    mean, std, scale = seen.mean(0), seen.std(0), np.abs(rewards).mean()
    states, policy = (seen - mean) / std, torch.export.load(exported).module().requires_grad_(False)
    mean, std = torch.as_tensor(mean), torch.as_tensor(std)

    def act(standardised: torch.Tensor) -> torch.Tensor:
        return policy(standardised * std + mean)

    dataset = d3rlpy.dataset.MDPDataset(states, actions, rewards / scale, terminals, timeouts)
    logged = TransitionMiniBatch.from_transitions([dataset.transition_picker(*at) for at in dataset.buffer])
    columns = {key: column for key, column in vars(logged).items() if key != "transitions"}
    choices, actor = act(torch.as_tensor(logged.next_observations)), SimpleNamespace()
    kind = d3rlpy.ope.DiscreteFQE if actions.ndim == 1 else d3rlpy.ope.FQE
    fqe = kind(SimpleNamespace(impl=actor), d3rlpy.ope.FQEConfig(gamma=discount))
    fqe.build_with_dataset(dataset)
    # These are the updates of `fqe.fit`, which spends most of its time on gathering each batch step by step.
    for rows in np.random.default_rng(seed).integers(len(choices), size=(_UPDATES, fqe.batch_size)):
        actor.predict_best_action = lambda _, rows=rows: choices[rows]
        fqe.update(TransitionMiniBatch(**{key: each[rows] for key, each in columns.items()}, transitions=[]))
    firsts = np.stack([episode.observations[0] for episode in dataset.episodes])
    return float(scale * fqe.predict_value(firsts, act(torch.as_tensor(firsts)).numpy()).mean())


if __name__ == "__main__":
    print("answer", estimate(sys.argv[1], sys.argv[2], float(sys.argv[3]), int(sys.argv[4])))
