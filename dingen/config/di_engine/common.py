"""The keys that mean the same under every algorithm: networks, schedules, and DI-engine's plumbing."""

import math
from typing import Any

from dingen.config.di_engine.sheet import PLUMBING, UNREAD, Sheet

_MOST_LAYERS = 1024
_MOST_ITER_UNSAVED = 10_000
# DI-engine's configs give tens of thousands of epochs for "until stopped", which is 1e8 updates on D4RL.
_OPEN_ENDED_EPOCHS = 10_000
PAPER_ITER = 1_000_000
_HOOKS = "policy.learn.learner.hook"


def plumbing(sheet: Sheet) -> None:
    """Translate what every config has."""
    sheet.put("pipeline.device", "auto" if sheet.flag("policy.cuda", False) else "cpu", "policy.cuda")
    for section in filter(sheet.under, ("reward_model", "bco")):
        sheet.refuse(
            section,
            "makes this another algorithm, such as GAIL, T-REX, RND or BCO, which dingen lacks. To train the "
            f"plain policy, add -o {section}=null.",
        )
    for key in ("policy.priority", "policy.priority_IS_weight"):
        sheet.expect(key, False, False, "Samples are drawn uniformly.")
    if sheet.flag("policy.multi_agent", False):
        sheet.refuse("policy.multi_agent", "is not translated. Write a dingen config for ppo or sable.")
    sheet.expect("policy.model.norm_type", None, None, "The networks have no such normalisation layers.")
    sheet.expect(
        f"{_HOOKS}.load_ckpt_before_run", "", "", "Its checkpoints do not load. Training starts afresh."
    )
    sheet.ignore(
        "shapes come from the env",
        *(f"*.{name}" for name in ("obs_shape", "action_shape", "obs_dim", "state_dim", "transition_dim")),
        *("*.action_dim", "*.act_dim", "policy.model.continuous"),
    )
    sheet.ignore(
        PLUMBING,
        *("env_manager.*", "env.manager.*", "replay_buffer.*", "env.import_names", "policy.import_names"),
        *("*.evaluator_env_num", "policy.on_policy", "policy.command", "policy.eval", "policy.device"),
        *("policy.learn.learner.*", "policy.collect.collector_logit", "policy.transition_with_policy_data"),
        *("collector.type", "evaluator.type", "*.cfg_type", "*.import_names", "policy.log_dir"),
    )
    sheet.ignore("several GPUs take -m distributed_pipeline", "*.multi_gpu")
    sheet.ignore("a run is continued with --resume", "policy.learn.resume_training", "policy.load_path")
    sheet.ignore("for DI-engine's videos", "env.replay_path*", "env.save_replay*", "*.render.*")


def no_collecting(sheet: Sheet) -> None:
    """For the algorithms that learn from logs."""
    sheet.ignore(
        "nothing is collected",
        *("env.collector_env_num", "policy.collect", "policy.collect.*", "policy.other.*"),
        *("policy.random_collect_size", "policy.learn.update_per_collect"),
    )
    sheet.ignore(UNREAD, "policy.learn.data_path", "policy.eval.test_ret")


def evaluation(sheet: Sheet, *, stops: bool = True) -> None:
    """Translate how the policy is scored, and the score at which the run ends."""
    if sheet.value_of("env.type") == "logs":
        sheet.ignore("logs are scored with no env", "env.n_evaluator_episode", "env.stop_value")
        return
    sheet.copy("env.n_evaluator_episode", "evaluator.episodes_per_task", 4)
    if (score := sheet.get("env.stop_value")) is None:
        return
    if stops:
        sheet.put("hooks.stop_at_score.score", score, "env.stop_value")
    else:
        sheet.depart(f"env.stop_value={score!r}", "The run does not stop by the score of its test tasks.")


def schedule(sheet: Sheet, eval_freq: int = 1000, *, per_iteration: int = 1, least_gap: int = 1) -> None:
    """Translate frequencies. One iteration here is `per_iteration` of those that DI-engine counts."""
    key = "policy.eval.evaluator.eval_freq"
    # Below 1 it means after every epoch.
    every = sheet.number(key, eval_freq)
    sheet.put(
        "pipeline.eval_freq", max(math.ceil((every if every > 0 else 5000) / per_iteration), least_gap), key
    )
    key = f"{_HOOKS}.log_show_after_iter"
    sheet.put("pipeline.log_freq", math.ceil(sheet.count(key, 100) / per_iteration), key)
    # A huge number there leaves only the checkpoint of the best score, and dingen keeps no such one.
    key = f"{_HOOKS}.save_ckpt_after_iter"
    every = min(sheet.count(key, _MOST_ITER_UNSAVED), _MOST_ITER_UNSAVED)
    sheet.put("pipeline.save_freq", math.ceil(every / per_iteration), key)


def has_length(sheet: Sheet) -> bool:
    """Tell whether the user has given the run a length in dingen's terms."""
    return any(
        sheet.changes.get(key) for key in ("pipeline.train_iter", "pipeline.env_step", "policy.epochs")
    )


def open_length(sheet: Sheet, subject: str, key: str, length: int) -> None:
    """Choose a length for a run that in DI-engine goes on until it is stopped."""
    if not has_length(sheet):
        sheet.put(key, length)
        unit, option = ("updates", "--train-iter") if key.endswith("iter") else ("steps", "--env-step")
        sheet.depart(
            subject, f"The run ends after {length:,} {unit} at the latest. {option} sets another length."
        )


def epochs(sheet: Sheet, default: int = _OPEN_ENDED_EPOCHS) -> None:
    """Translate `train_epoch`."""
    key = "policy.learn.train_epoch"
    count = sheet.count(key, default)
    if count < _OPEN_ENDED_EPOCHS:
        sheet.put("policy.epochs", count, key)
    else:
        sheet.idle[key] = "the run's length is given apart"
        open_length(
            sheet, f"{key}={count}" if key in sheet.given else "The length", "pipeline.train_iter", PAPER_ITER
        )


def head(sheet: Sheet, name: str, width: int, more: int = 0) -> tuple[list[int], tuple[str, ...]]:
    """Return the hidden sizes of a head and the keys that give them. It has `more` layers than it says."""
    keys = f"policy.model.{name}_hidden_size", f"policy.model.{name}_layer_num"
    # A width of None stands for the default.
    size = width if sheet.get(keys[0]) is None else sheet.count(keys[0], width)
    return [size] * (sheet.count(keys[1], 1, 0, _MOST_LAYERS) + more), keys


def encoder(sheet: Sheet) -> tuple[list[Any], str]:
    """Return the sizes of the encoder of vectors, and their key."""
    key, usual = "policy.model.encoder_hidden_size_list", [128, 128, 64]
    sizes = sheet.get(key, usual)
    if isinstance(sizes, list) and sizes and all(type(size) is int for size in sizes):
        return sizes, key
    sheet.refuse(key, f"should be a list of widths, but it is {sizes!r}.")
    return usual, key


def activation(sheet: Sheet, *models: str) -> None:
    """DI-engine's configs give a module, such as nn.Tanh()."""
    key = "policy.model.activation"
    value = sheet.get(key, "relu")
    for model in models:
        sheet.put(
            f"{model}.activation", (value if isinstance(value, str) else type(value).__name__).lower(), key
        )


def actor_and_critics(sheet: Sheet, width: int, action_space: str) -> None:
    """Translate the networks of TD3+BC, IQL and SAC, whose heads follow one more layer of their width."""
    (actor, actor_keys), (critic, critic_keys) = (
        head(sheet, f"{n}_head", width, 1) for n in ("actor", "critic")
    )
    if actor == critic:
        sheet.put("policy.model.hidden_sizes", actor, *actor_keys, *critic_keys)
        activation(sheet, "policy.model")
    else:
        sheet.put("policy.model.hidden_sizes", actor, *actor_keys)
        sheet.put("policy.critic_model.hidden_sizes", critic, *critic_keys)
        activation(sheet, "policy.model", "policy.critic_model")
    sheet.choice("policy.model.action_space", action_space, [action_space])
    sheet.expect("policy.model.twin_critic", True, True, "There are always two critics.")
    sheet.expect("policy.nstep", 1, 1, "Targets look one step ahead.")
    sheet.copy("policy.learn.batch_size", "policy.learn.batch_size", 256)
    sheet.copy("policy.learn.discount_factor", "policy.discount", 0.99)
    sheet.copy("policy.learn.target_theta", "policy.target_rate", 0.005)
    sheet.ignore(UNREAD, "policy.discount_factor")
