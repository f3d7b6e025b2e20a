"""The task families and the `meta_traj` data of DI-engine's pull request 771."""

import re
from pathlib import Path

from dingen.config.di_engine import common
from dingen.config.di_engine.sheet import PLUMBING, UNREAD, Sheet
from dingen.utils.text import listed

_FAMILIES = {
    "walker_param": "walker.*param",
    "hopper_param": "hopper.*param",
    "cheetah_vel": "cheetah.?vel",
    "cheetah_dir": "cheetah.?dir",
    "ant_dir": "ant.?dir",
    "point_robot": "point.?robot",
}
_MOST_TASKS = 100_000


def task_family(sheet: Sheet, length: int) -> None:
    """Translate the env, its split and its data. The run lasts `length` updates."""
    name = sheet.get("env.env_id")
    family = next((ours for ours, pattern in _FAMILIES.items() if re.search(pattern, str(name), re.I)), None)
    if family is None and "env.type" not in sheet.changes:
        sheet.refuse(
            "env.env_id", f"{name!r} is no task family here. Add -o env.type=NAME; see `dingen -q env`."
        )
    sheet.put("env.type", family or "logs", "env.type", "env.env_id")
    _split(sheet)
    _data(sheet)
    common.no_collecting(sheet)
    common.evaluation(sheet, stops=False)
    key = "policy.learn.train_epoch"
    common.open_length(sheet, f"{key}={sheet.count(key, 60_000)}", "pipeline.train_iter", length)
    sheet.expect("policy.no_state_normalize", False, False, "Observations are always standardised.")
    sheet.depart(
        "The data's statistics",
        "One set, from the training tasks, serves all. The pull request has a set for each task, test tasks "
        "included, and trains on one task after another.",
    )
    sheet.ignore("dataset.test_id lists the test tasks", "*.test_num", "policy.eval.evaluator.test_env_num")
    sheet.ignore("actions always span the env's bounds", "env.use_act_scale", "policy.no_action_normalize")
    sheet.ignore(
        PLUMBING,
        *("policy.need_init_dataprocess", "policy.need_reward", "dataset.cond", "dataset.need_next_obs"),
        "policy.learn.eval_batch_size",
    )
    of_diffuser = (
        "returns_scale termination_penalty max_path_length use_padding include_returns normed horizon"
    )
    sheet.ignore(
        UNREAD,
        *(f"env.{name}" for name in of_diffuser.split()),
        *("policy.max_ep_len", "dataset.context_len", "policy.learn.discount_factor"),
    )


def _split(sheet: Sheet) -> None:
    key, total, trained = "dataset.test_id", "policy.task_num", "policy.train_num"
    tests = sheet.get(key)
    if not (isinstance(tests, list) and tests):
        sheet.refuse(key, f"should list the ids of the test tasks, but it is {tests!r}.")
        tests = [0]
    sheet.put("env.test_tasks", tests, key)
    if sheet.get(total) is None:
        sheet.refuse(total, "is missing. Give the number of tasks in the data.")
    others = [task for task in range(sheet.count(total, 2, most=_MOST_TASKS)) if task not in tests]
    sheet.put("env.train_tasks", others[: sheet.count(trained, len(others) or 1)], total, trained)
    if sheet.value_of("env.train_tasks") == others[:1] != others:
        sheet.depart(
            f"{trained}=1",
            "As in the pull request, only one task is trained on, which cannot teach adapting. Add "
            f"-o {trained}={len(others)} for all.",
        )


def _data(sheet: Sheet) -> None:
    key, parameters = "dataset.data_dir_prefix", "dataset.env_param_path"
    prefix = Path(str(sheet.get(key))).expanduser()
    sheet.get(parameters)
    if "dataset.path" not in sheet.changes:
        files = sorted(path.name for path in prefix.parent.glob("*.hdf5"))
        others = [
            name
            for name in files
            if not re.fullmatch(rf"{re.escape(prefix.name)}_\d+_sub_task_0\.hdf5", name)
        ]
        if others == files:
            sheet.depart(
                f"{key}={str(prefix)!r}",
                "There are no such files, so dingen's own data for this family is made and trained on.",
            )
        elif others:
            sheet.refuse(
                key, f"dingen reads its whole folder, which also has {listed(others)}. Move those out."
            )
        else:
            sheet.put("dataset.path", str(prefix.parent), key)
    if sheet.value_of("dataset.path") and sheet.value_of("env.type") != "logs":
        sheet.depart(
            parameters,
            "The tasks' parameters are not read. A task is scored in dingen's own task of that id, which is "
            "NOT the one that your files were recorded in, unless dingen made them. Add -o env.type=logs to "
            "score on the logs, or -o dataset.path=null to train on dingen's data.",
        )
    else:
        sheet.idle[parameters] = "the tasks are dingen's own"
