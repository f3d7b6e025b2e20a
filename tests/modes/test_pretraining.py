"""`policy.init_from` with a zoo config's name."""

import sys
import types

import pytest

import dingen
from tests.support.files import pickled_episode, stored_result, write_pickle
from tests.support.online import SMALL_DIFFUSION
from tests.support.toy import toy_config


@pytest.fixture
def fine_tune(monkeypatch, tmp_path):
    """Return what runs DPPO from a small zoo config, what lists the cache, and that config's module."""
    monkeypatch.setenv("DINGEN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("dingen.modes.serial.write_report", lambda *_: None)
    module = types.ModuleType("toy_cloning")
    module.main_config = toy_config() | {"policy": {"type": "diffusion_bc"}}
    monkeypatch.setitem(sys.modules, "toy_cloning", module)
    dingen.CONFIG_REGISTRY.declare("toy_cloning", "toy_cloning")
    config = toy_config() | {
        "policy": {"type": "dppo", "init_from": "toy_cloning", **SMALL_DIFFUSION},
        "collector": {"env_num": 2, "rollout_length": 2},
    }

    def run(seed=0, **overrides):
        return dingen.serial_pipeline(config, seed, overrides=overrides, train_iter=1)

    return (
        run,
        lambda: sorted(path for path in (tmp_path / "cache/pretrained").iterdir() if path.is_dir()),
        module,
    )


def test_it_is_trained_once_for_all_seeds_and_says_so(fine_tune, caplog):
    run, cached, _ = fine_tune
    with caplog.at_level("INFO"):
        first, _ = run(), run(1)
    assert (caplog.text.count("Pre-training toy_cloning first"), len(cached())) == (1, 1)
    assert caplog.text.count("Starting from the pre-trained toy_cloning") == 2
    assert first.initial_score == pytest.approx(stored_result(cached()[0])["score"])


def test_other_data_or_another_network_is_trained_anew(fine_tune, tmp_path):
    run, cached, _ = fine_tune
    for seed, expected in ((0, 1), (0, 1), (1, 2)):
        write_pickle(tmp_path / "logs" / "toy-0-expert.pkl", [pickled_episode(seed=seed)])
        run(dataset={"path": "logs"})
        assert len(cached()) == expected
    run(dataset={"path": "logs"}, policy={"chunk_length": 2})
    assert len(cached()) == 3


def test_logs_whose_ends_are_corrected_are_trained_anew(fine_tune, tmp_path):
    run, cached, _ = fine_tune
    episode = pickled_episode(length=8)
    for ends in (episode["terminals"], episode["terminals"] & False):
        write_pickle(tmp_path / "logs" / "toy-0-expert.pkl", [episode | {"terminals": ends}])
        run(dataset={"path": "logs"})
    assert len(cached()) == 2


def test_tuning_on_validation_tasks_keeps_them_out_of_pre_training(fine_tune):
    assert fine_tune[0](evaluator={"split": "validation"}).scored_on == "validation tasks"


def test_stopped_pre_training_goes_on_with_the_same_command(fine_tune, caplog):
    run, _, module = fine_tune
    module.main_config["hooks"] = {"mishap": {"at": 5}}
    with pytest.raises(KeyboardInterrupt, match="The same command continues it"):
        run()
    with caplog.at_level("INFO"):
        assert run().status == "finished"
    assert "Resuming from iteration 5" in caplog.text


def test_a_resumed_run_needs_no_cache(fine_tune, monkeypatch, tmp_path):
    run_dir = fine_tune[0]().run_dir
    monkeypatch.setenv("DINGEN_CACHE", str(tmp_path / "empty"))
    assert dingen.serial_pipeline(run_dir=run_dir, resume=True, train_iter=2).train_iter == 2
    assert not (tmp_path / "empty").exists()
