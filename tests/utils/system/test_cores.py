import os

import pytest
import torch

import dingen
from dingen.utils.system import cgroups
from dingen.utils.system.cores import threads_for, usable_cores
from dingen.utils.system.threads import cores_taken


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """It has 64 cores, and this process is in the group /job/step."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIPS", tmp_path / "memberships")
    (tmp_path / "memberships").write_text("0::/job/step\n")

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "400000 100000"}, 4),
        ({"job/cpu.max": "300000 100000", "job/step/cpu.max": "800000 100000"}, 3),
        ({"cpu.max": "20000 100000"}, 1),
        ({"cpu/job/cpu.cfs_quota_us": 100000, "cpu/job/cpu.cfs_period_us": 50000}, 2),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
    ],
)
def test_a_quota_counts_as_cores(files, cores, machine):
    machine(files)
    assert usable_cores() == cores


def test_threads_grow_with_the_root_of_the_work():
    assert [threads_for(work) for work in (0, 5e5, 2e6, 5e7)] == [1, 1, 2, 10]


@pytest.mark.parametrize(
    ("overrides", "variable", "wanted"),
    [
        ({}, None, (1, 3)),
        ({"policy.learn.batch_size": 2000}, None, (3, 3)),
        ({"pipeline.threads": 2}, None, (2, 2)),
        ({}, "4", (4, 4)),
    ],
)
def test_a_run_takes_threads_by_its_work_and_quota_and_gives_them_back(
    overrides, variable, wanted, machine, train, monkeypatch
):
    seen = set()

    @dingen.HOOK_REGISTRY.register("count_threads")
    class CountThreads(dingen.Hook):
        def after_step(self, training):
            seen.add((torch.get_num_threads(), cores_taken()))

    machine({"cpu.max": "300000 100000"})
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if variable:
        monkeypatch.setenv("OMP_NUM_THREADS", variable)
    torch.set_num_threads(4)
    train(overrides=overrides | {"hooks.count_threads": {}}, train_iter=1)
    assert (seen, torch.get_num_threads()) == ({wanted}, 4)
