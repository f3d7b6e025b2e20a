"""Run folders with chosen scores, which nothing has trained."""

import json
from pathlib import Path


def make_run(name, env, seed, score, normalised=None, status="finished", root="runs", **policy):
    folder = Path(root, str(len(list(Path(root).glob("*")))))
    folder.mkdir(parents=True)
    config = {
        "exp_name": name,
        "seed": seed,
        "env": {"type": env},
        "dataset": {},
        "policy": {"type": "bc", **policy},
    }
    result = {"status": status, "seed": seed, "score": score, "initial_score": -10.0, "per_task": {}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "result.json").write_text(json.dumps(result | {"normalised_score": normalised}))
    (folder / "metrics.jsonl").write_text(json.dumps({"train_iter": 10, "score": score}) + '\n{"train_it')
