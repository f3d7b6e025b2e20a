"""Several compiled updates in one pass of the loop, which must change nothing but the time."""

import signal

import pytest
import torch

import dingen
from dingen.policies.offline.bc import BehaviourCloning
from dingen.train import loop
from dingen.train.hooks import SaveHook
from dingen.train.learner import Learner
from tests.support.files import metrics, same_weights, untimed_metrics
from tests.support.policies import small_config

SETTINGS = {
    "pipeline.compile": True,
    "pipeline.train_iter": 30,
    "pipeline.log_freq": 10,
    "pipeline.eval_freq": 0,
    "pipeline.save_freq": 0,
}
OFFLINE = [
    name
    for name in dingen.POLICY_REGISTRY.names()
    if getattr(dingen.POLICY_REGISTRY.get(name), "sources", ())[:1] == ("dataset",)
]


@pytest.fixture(autouse=True)
def bursts(monkeypatch):
    """The first iteration and the length of each burst. Traces run uncompiled, which is quicker."""
    seen, burst = [], Learner.burst

    def watched(learner, batches, done, turns):
        seen.append((done, len(batches)))
        return burst(learner, batches, done, turns)

    monkeypatch.setattr(Learner, "burst", watched)
    monkeypatch.setattr("torch._inductor.standalone_compile", lambda trace, *_, **__: trace)
    return seen


@pytest.mark.parametrize(
    "name", [name if name == "td3bc" else pytest.param(name, marks=pytest.mark.slow) for name in OFFLINE]
)
def test_bursts_give_the_bits_and_the_logs_of_single_steps(name, bursts, monkeypatch):
    together = dingen.serial_pipeline(small_config(name), overrides=SETTINGS).run_dir
    assert bursts
    monkeypatch.setattr(loop, "_LONGEST_BURST", 1)
    singly = dingen.serial_pipeline(small_config(name), overrides=SETTINGS).run_dir
    assert same_weights(together, singly)
    assert untimed_metrics(together) == untimed_metrics(singly)


def test_a_burst_ends_at_each_line_evaluation_and_checkpoint(train, bursts):
    run = train(overrides=SETTINGS | {"pipeline.eval_freq": 14, "pipeline.save_freq": 25}).run_dir
    assert bursts == [(1, 9), (10, 4), (14, 6), (20, 5), (25, 3), (28, 2)]
    assert [line["train_iter"] for line in metrics(run) if "score" in line] == [14, 28, 30]
    assert (run / "ckpt" / "iter_000000025").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"hooks.mishap": {}},
        {"policy": None, "policy.type": "iql", "collector.type": "mixed", "pipeline.train_iter": 4},
    ],
    ids=["a hook that sees every step", "batches that depend on the policy"],
)
def test_some_runs_have_no_bursts(settings, train, bursts, caplog):
    with caplog.at_level("INFO", "dingen"):
        train(overrides=SETTINGS | settings)
    assert ("Compiling" in caplog.text, bursts) == (True, [])


def test_a_hook_does_not_inherit_a_period_for_its_own_work(train):
    seen = []

    @dingen.HOOK_REGISTRY.register("watching_save")
    class WatchingSave(SaveHook):
        only_watches = True

        def after_step(self, training):
            seen.append(training.train_iter)

    train(overrides=SETTINGS | {"hooks.watching_save": {}})
    assert seen == list(range(1, 31))


def test_a_sampler_from_elsewhere_is_not_drawn_ahead(bursts, monkeypatch):
    sampler = BehaviourCloning.sampler
    monkeypatch.setattr(
        BehaviourCloning, "sampler", lambda policy, data: lambda size: sampler(policy, data)(size)
    )
    dingen.serial_pipeline(small_config("bc"), overrides=SETTINGS)
    assert not bursts


def test_a_signal_ends_a_burst_after_its_present_update_and_the_run_resumes_to_the_same_bits(
    train, monkeypatch, tmp_path
):
    settings, calls, set_state = SETTINGS | {"policy.model.dropout": 0.1}, [], torch.set_rng_state
    whole = train("whole", settings).run_dir

    def interrupting(state):
        calls.append(set_state(state))
        if len(calls) == 12:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(torch, "set_rng_state", interrupting)
    with pytest.raises(KeyboardInterrupt):
        train("cut", settings)
    assert [path.name for path in (tmp_path / "cut" / "ckpt").glob("iter*")] == ["iter_000000013"]
    cut = train("cut", settings, resume=True).run_dir
    assert same_weights(whole, cut)
    assert untimed_metrics(whole) == untimed_metrics(cut)
