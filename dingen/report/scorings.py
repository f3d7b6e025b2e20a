"""Saying in words how a score was measured. Scores compare only where the words are the same."""

from collections.abc import Mapping
from typing import Any

from dingen.run.later import LaterEvaluation
from dingen.run.result import Result

# These score with no simulator, on another scale than a return's.
_ON_LOGS = {"action_error": "action error", "fqe": "estimated return"}
_EVALUATORS = {
    "meta": "with demonstrations",
    "adaptation": "no demonstration",
    "finetune": "fine-tuned on demonstrations",
    "episodes": "fresh episodes",
    **_ON_LOGS,
}
_FLAGS = {
    "wrong_task": "of another task",
    "shuffle_rewards": "shuffled rewards",
    "explore": "sampled actions",
}
# The words above cover these keys of an evaluator, or else they have no effect on a score.
_COVERED = {"type", "import_names", "context", "split", *_FLAGS, "video", "batch_size", "shown"}
# These only make a score more exact.
SAMPLE_SIZES = {"episodes_per_task", "trials_per_task", "samples"}
# A dataset's name and its scored tasks tell these keys of an env, or else they only bear on training.
_NOT_OF_THE_SIMULATOR = {"type", "id", "import_names", "reference_scores", "out_of_range"}
_NO_PART_IN_SCORING = {"import_names", "learn", "init_from"}


def is_return(config: Mapping[str, Any]) -> bool:
    """Tell whether a run's score is a mean return, which other policies' returns can be set beside."""
    return evaluator_of(config).get("type") in _EVALUATORS.keys() - _ON_LOGS.keys()


def is_usual(scoring: str) -> bool:
    """Tell whether these words may go unsaid where all scores have the same."""
    return scoring in {*_EVALUATORS.values(), "answers", "images"} - {*_ON_LOGS.values()}


def scale_suffix(config: Mapping[str, Any]) -> str:
    """Return what follows a dataset's name where the score is no return, so that the two share no row."""
    words = _ON_LOGS.get(evaluator_of(config).get("type", ""))
    return f" ({words})" if words else ""


def evaluator_of(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a stored config's section."""
    return config.get("evaluator") or {}


def protocol(config: Mapping[str, Any]) -> list[str]:
    """Describe the evaluator, what it shows the policy, and any control."""
    settings = evaluator_of(config)
    kind, context = str(settings.get("type", "")), settings.get("context", "dataset")
    words = [_EVALUATORS.get(kind, kind)]
    if context != "dataset":
        shown = "its own first episode" if context == "own" else f"{context} demonstrations"
        words = [f"with {shown}"] if kind == "meta" else [*words, f"with {shown}"]
    return [*filter(None, words), *(text for flag, text in _FLAGS.items() if settings.get(flag))]


def further_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the evaluator's settings that `protocol` does not tell."""
    return {key: value for key, value in evaluator_of(config).items() if key not in _COVERED}


def origin_settings(config: Mapping[str, Any], result: Result) -> dict[str, Any]:
    """Return the settings of the simulator that a run played in, and of any data that it had it make."""
    if not is_return(config):
        return {}
    env, dataset = config["env"], config["dataset"]
    keys = [key for key in env if key not in _NOT_OF_THE_SIMULATOR and not key.endswith("_tasks")]
    made = ("episodes_per_task", "seed") if result.data_digest and not dataset.get("path") else ()
    return {f"env.{key}": env[key] for key in keys} | {
        f"dataset.{k}": dataset[k] for k in made if k in dataset
    }


def other_conditions(later: LaterEvaluation, config: Mapping[str, Any], result: Result) -> list[str]:
    """Describe how a later evaluation's env, data and seed differ from those of its run."""
    changed, digest = (
        _changes(later, config, "env") | _changes(later, config, "dataset"),
        later.result.data_digest,
    )
    if not digest or digest == result.data_digest:
        # The file has only moved, or was not read.
        changed.pop("dataset.path", None)
    words = assignments(changed)
    if digest and result.data_digest and digest != result.data_digest and not changed:
        words.append(f"data of content {digest[:6]}")
    if later.result.scored_on != result.scored_on and evaluator_of(later.config).get("split") == "test":
        # Back on the test tasks, a run that set some aside is scored like any other.
        is_usual = evaluator_of(config).get("split") != "test" and not changed
        words += [] if is_usual else [later.result.scored_on]
    return words + [f"evaluation seed {later.result.seed}"] * (later.result.seed != result.seed)


def other_policy(later: LaterEvaluation, config: Mapping[str, Any]) -> str:
    """Describe the settings that the policy acted with and was not trained with, if there are any."""
    changed = {key.removeprefix("policy."): value for key, value in _changes(later, config, "policy").items()}
    return f"scored with {', '.join(assignments(changed))}" if changed else ""


def assignments(settings: Mapping[str, Any]) -> list[str]:
    """Write settings as a command would."""
    return [f"{key}={value}" for key, value in settings.items()]


def scored_tasks(result: Result) -> str:
    """List the tasks that a result covers, by name if they have one."""
    return ", ".join(result.task_names.get(task, str(task)) for task in sorted(result.per_task))


def _changes(later: LaterEvaluation, config: Mapping[str, Any], section: str) -> dict[str, Any]:
    """A key that the run's release lacked has changed only if the command set it."""

    def compare(before: Mapping[str, Any], now: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        found: dict[str, Any] = {}
        is_retyped = before.get("type") != now.get("type")
        for name in dict.fromkeys([*now, *(() if is_retyped else before)]):
            key, old, new = f"{prefix}.{name}", before.get(name), now.get(name)
            if name in _NO_PART_IN_SCORING or old == new:
                continue
            if isinstance(old, dict) and isinstance(new, dict):
                found |= compare(old, new, key)
            elif name in before or is_open(key) or (is_retyped and new):
                found[key] = new
        return found

    def is_open(key: str) -> bool:
        # An env's options are the user's own keys, which no release adds to.
        return ".options." in key or any(f"{given}.".startswith(f"{key}.") for given in later.given_keys)

    return compare(config.get(section) or {}, later.config.get(section) or {}, section)
