"""Every registered policy passes `dingen.check_policy`, and each of its checks can fail."""

import random

import pytest
import torch

import dingen
import tests.support.team  # noqa: F401
from dingen import testing as contract
from tests.support.policies import small_config

# Settings that switch on code which the defaults leave out.
FURTHER = [
    (
        "prompt_dt",
        {
            "head": "mixture",
            "lookahead": 2,
            "return_noise": 0.1,
            "windows_per_prompt": 2,
            "model": {"dropout": 0.1},
        },
    ),
    ("diffuser", {"model": {"type": "temporal_unet", "width": 8, "multipliers": [1, 2]}}),
    ("diffuser", {"model": {"type": "denoising_transformer"}, "diffusion": {"process": {"type": "flow"}}}),
    ("sable", {"memory": True, "use_step_count": True, "chunk_size": 6, "env": {}}),
    ("sable", {"chunk_size": 2, "env": {"continuous": True}}),
    ("ppo", {"env": {}}),
    ("image_generator", {"model": {"type": "mmdit"}}),
    ("image_generator", {"model": {"type": "ddt"}, "decoder": {"squared_weight": 1.0}}),
    ("dppo", {"loss_form": "pairs", "value_clip": 0.2, "diffusion": {"sampler": {"type": "ddim"}}}),
]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in dingen.POLICY_REGISTRY.names()),
        *(pytest.param(*further, marks=pytest.mark.slow) for further in FURTHER),
    ],
)
def test_a_policy_keeps_the_contract(name, settings, caplog):
    exempt = dingen.check_policy(small_config(name, **settings))
    assert "fails the check" not in caplog.text
    assert set(exempt) == ({"meta", "fullgraph"} if name == "grpo" else set())


def remembered(policy, terms):
    policy.offset += 0.1
    return terms


@pytest.mark.parametrize(
    ("check", "slip"),
    [
        ("update", lambda policy, terms: terms * 0),
        ("split", lambda policy, terms: terms / terms.detach().mean()),
        ("load", remembered),
        ("resume", lambda policy, terms: terms * random.SystemRandom().uniform(-1, 1)),
        ("meta", lambda policy, terms: terms * torch.ones(6, 1)),
        ("meta", lambda policy, terms: terms * terms.max().item()),
        ("fullgraph", lambda policy, terms: terms if terms.sum() > 0 else -terms),
        ("bf16", lambda policy, terms: terms + 50 * (policy.output * 0 + 1000 + 1 - 1000)),
    ],
)
def test_a_check_catches_its_slip(check, slip):
    @dingen.POLICY_REGISTRY.register("slipping")
    class Slipping(dingen.Policy):
        offset = 0.0

        def __init__(self, config, spec):
            super().__init__(config, spec)
            self.linear = torch.nn.Linear(2, 1)

        def decide(self, observations):
            self.output = self.linear(observations)
            return self.output + self.offset

        def loss(self, batch):
            return dingen.Loss.mean(
                slip(self, (self.decide(batch["observations"]) - batch["actions"]).square())
            )

    with pytest.raises(AssertionError, match=f"'slipping' fails the check '{check}'"):
        dingen.check_policy(small_config("slipping"), checks=[check])


def test_a_statistic_of_the_batch_costs_only_a_warning_where_no_check_is_named(monkeypatch, caplog):
    monkeypatch.setattr(contract, "_CHECKS", {"split": contract._CHECKS["split"]})
    monkeypatch.setattr("dingen.policies.offline.td3bc.TD3BC.loss", lambda own, batch: own.actor_loss(batch))
    monkeypatch.setattr("dingen.policies.offline.td3bc.TD3BC.updates", dingen.Policy.updates)
    dingen.check_policy(small_config("td3bc"))
    assert "give its Update whole_batch=True" in caplog.text
