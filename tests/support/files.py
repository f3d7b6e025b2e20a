"""Writing inputs and reading outputs as a user would."""

import json
import pickle

import numpy as np
import torch

import dingen


def pickled_episode(length=12, observation_size=2, seed=0):
    rng = np.random.default_rng(seed)
    observations = rng.normal(size=(length + 1, observation_size)).astype(np.float32)
    return {
        "observations": observations[:-1],
        "next_observations": observations[1:],
        "actions": rng.uniform(-1, 1, (length, 1)).astype(np.float32),
        "rewards": rng.normal(size=(length, 1)).astype(np.float32),
        "terminals": (np.arange(length) == length - 1)[:, None],
    }


def write_pickle(path, content, protocol=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(content, protocol))
    return path


def write_prompt_files(folder, tasks=range(10), family="toy", **shape):
    for task in tasks:
        episodes = [pickled_episode(seed=10 * task + number, **shape) for number in range(3)]
        write_pickle(folder / f"{family}-{task}-prompt-expert.pkl", episodes)
    return folder


def metrics(run_dir):
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def untimed_metrics(run_dir):
    return [{key: line[key] for key in line if "second" not in key} for line in metrics(run_dir)]


def stored_result(run_dir):
    return json.loads((run_dir / "result.json").read_text())


def same_weights(first_run, second_run):
    first, second = (dingen.load_policy(run).state_dict() for run in (first_run, second_run))
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}
