"""A batch gives the same gradient, and each sample noise of its own, however it is divided."""

from dataclasses import dataclass, field

import pytest
import torch
from torch import distributions, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dingen
from dingen.cluster.world import World
from dingen.models.layers import Dropout
from dingen.train.execution import Execution
from dingen.train.gradients import Gradients
from tests.support.toy import build_policy, toy_family

SIZE = 11
# Micro-batch sizes and numbers of ranks. Pieces have 1, 2, 3, 5, 6 or 10 rows, as other axes of draws do.
DIVISIONS = [(1, 1), (2, 1), (10, 1), (None, 2), (3, 2)]


@dataclass(frozen=True)
class InTurn(World):
    """Ranks that run one after the other, so that the last has the sum."""

    sent: list = field(default_factory=list)

    def add_up(self, tensor):
        self.sent.append(tensor.clone())
        tensor.copy_(sum(self.sent))


def gradient(policy, update, batch, micro_batch_size=None, ranks=1):
    policy.config.learn.micro_batch_size, sent = micro_batch_size, []
    for rank in range(ranks):
        torch.manual_seed(1)
        metrics = Gradients(policy, update, Execution(InTurn(rank, ranks, sent=sent)))(batch)
    return [own.grad for own in update.parameters], metrics, torch.rand(1)


class Noisy(dingen.Policy):
    """Row i of its gradient is the noise that sample i got."""

    def __init__(self, draw, **learn):
        super().__init__(dingen.Policy.Config(learn=learn), toy_family().spec)
        self.draw, self.rows = draw, nn.Parameter(torch.zeros(SIZE, 1))
        self.batch = {"ids": torch.arange(SIZE), "x": torch.linspace(0.1, 0.9, 3 * SIZE).view(SIZE, 3)}

    def loss(self, batch):
        noise = self.draw(batch["x"]).reshape(len(batch["x"]), -1)
        code = noise.float() @ torch.arange(1.0, noise.shape[1] + 1).sqrt()
        return dingen.Loss.mean(self.rows[batch["ids"], 0] * code)

    def noise(self, *division):
        return gradient(self, *self.updates(), self.batch, *division)


def tenfold(x):
    return x.expand(10, -1, -1)


def by_sample(noise):
    return noise.transpose(0, 1)


CUT_FROM_THE_WHOLE = {
    "first axis": lambda x: torch.randn(len(x), 6),
    "second axis": lambda x: by_sample(torch.randn(10, len(x), 3)),
    "last axis": lambda x: torch.rand(size=(6, 5, len(x))).movedim(2, 0),
    "flattened": lambda x: torch.randn(len(x) * 10, 2),
    "like": lambda x: by_sample(torch.rand_like(tenfold(x)) + torch.randint_like(tenfold(x), 50)),
    "like, transposed": lambda x: torch.randn_like(x.T).T,
    "randint": lambda x: torch.randint(3, 999, (10, len(x))).T,
    "in place": lambda x: by_sample(x.new_empty(10, len(x)).uniform_(-1, 1) + x.T[:1].clone().normal_()),
    "out": lambda x: torch.randn(2, len(x), out=torch.empty(2, len(x))).T,
    "one for all": lambda x: torch.randn(6, 3).sum(0) * torch.rand(()) + torch.randn_like(x),
    "normal": lambda x: by_sample(torch.normal(tenfold(x), x) + torch.normal(0.0, 1.0, (10, len(x), 3))),
    "multinomial": lambda x: torch.multinomial(x, 10, True) + x.multinomial(1),
    "multinomial of one row": lambda x: torch.multinomial(torch.ones(10), len(x), replacement=True),
    "Normal": lambda x: by_sample(distributions.Normal(x, 1.0).rsample((10,))),
    "Categorical": lambda x: distributions.Categorical(x).sample((10,)).T,
    "Bernoulli": lambda x: by_sample(distributions.Bernoulli(x).sample((10,))),
    "Exponential": lambda x: by_sample(distributions.Exponential(x).sample((5,))),
    "gumbel_softmax": nn.functional.gumbel_softmax,
}


@pytest.mark.parametrize("name", CUT_FROM_THE_WHOLE)
def test_a_sample_gets_the_noise_that_it_has_in_the_whole_batch(name):
    policy = Noisy(CUT_FROM_THE_WHOLE[name])
    whole = policy.noise()
    for division in DIVISIONS:
        assert_close(policy.noise(*division), whole)


def where_chosen(x):
    chosen = (100 * x).long() % 3 > 0
    return torch.zeros_like(x).masked_scatter(chosen, torch.randn(int(chosen.sum()))) + torch.randn(len(x), 1)


def refusing_four_rows(x):
    if len(x) == 4:
        raise ValueError("four rows")
    return torch.randn(10, len(x)).T


OF_THE_PIECES_OWN = {
    "dropout": lambda x: nn.functional.dropout(torch.ones(len(x), 60)),
    "our dropout": lambda x: Dropout(0.5)(torch.ones(len(x), 60)),
    "a loop over samples": lambda x: torch.stack([torch.randn(3) for _ in x]),
    "a size from the data": where_chosen,
    "two axes": lambda x: torch.randn(len(x), len(x))[:, 0],
    "Beta": lambda x: distributions.Beta(torch.ones(len(x)), 1.0).sample(),
    "a loss that refuses a trial": refusing_four_rows,
}


@pytest.mark.parametrize("name", OF_THE_PIECES_OWN)
@pytest.mark.parametrize("division", [(1, 1), (3, 2)])
def test_noise_that_cannot_be_cut_is_still_each_samples_own(name, division):
    assert len(Noisy(OF_THE_PIECES_OWN[name]).noise(*division)[0][0].unique()) == SIZE


def test_the_next_batch_of_an_iteration_gets_other_dropout():
    policy, seen = Noisy(OF_THE_PIECES_OWN["dropout"], micro_batch_size=3), []
    gradients = Gradients(policy, *policy.updates(), Execution())
    for _ in range(3):
        gradients(policy.batch)
        seen.append(policy.rows.grad)
    assert len(torch.cat(seen).unique()) == 3 * SIZE


def test_ranks_with_equal_generators_of_their_own_get_different_noise():
    policy = Noisy(lambda x: torch.randn(10, len(x), generator=torch.Generator().manual_seed(5)).T)
    assert_close(policy.noise(3, 2), policy.noise())


def test_the_backward_pass_of_a_checkpoint_sees_the_noise_of_the_forward_pass():
    policy = Noisy(None)
    policy.rows.data.fill_(1.0)

    def loss(batch):
        rows = policy.rows[batch["ids"]]
        return dingen.Loss.mean(
            checkpoint(lambda own: own * torch.randn_like(own), rows, use_reentrant=False)
        )

    (slopes,), metrics, _ = gradient(policy, dingen.Update("u", loss, [policy.rows]), policy.batch, 3)
    assert_close(slopes.sum(), metrics["loss"])


def test_finding_the_draws_leaves_running_statistics_alone():
    policy = Noisy(lambda x: policy.norm(torch.randn_like(x)))
    policy.norm = nn.BatchNorm1d(3, affine=False)
    policy.noise(6)
    assert policy.norm.num_batches_tracked == 2


def test_a_loss_that_asks_for_the_whole_batch_gets_it():
    policy = Noisy(lambda x: nn.functional.dropout(x / x.std(0))[torch.randperm(len(x))])
    update = dingen.Update("u", policy.loss, [policy.rows], whole_batch=True)
    for division in DIVISIONS:
        assert_close(gradient(policy, update, policy.batch, *division), policy.noise())


@pytest.mark.parametrize("name", ["td3bc", "iql", "sac"])
def test_an_actor_critics_gradients_are_those_of_the_whole_batch(name):
    policy = build_policy(name, model={"hidden_sizes": [8]})
    shapes = {"observations": [2], "next_observations": [2], "actions": [1], "task_parameters": [1]}
    batch = {key: 3 * torch.randn(SIZE, *shape) for key, shape in (shapes | {"rewards": []}).items()}
    batch["terminated"] = torch.rand(SIZE) < 0.3
    for update in policy.updates():
        whole = gradient(policy, update, batch)
        for division in DIVISIONS:
            assert_close(gradient(policy, update, batch, *division), whole)
