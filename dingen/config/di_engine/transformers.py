"""The Decision Transformer and Prompt-DT."""

from dingen.config.di_engine import common, envs, meta
from dingen.config.di_engine.envs import D4RL
from dingen.config.di_engine.sheet import UNREAD, Sheet

# What DI-engine's entry for D4RL trains for, and Prompt-DT's authors too.
_ITER = 50_000
_PLAIN_PROMPT_DT = {
    "head": "squared_error",
    "return_noise": 0.0,
    "return_margin": None,
    "hide_task_marks": False,
    "use_rewards": False,
    "prompt_dropout": 0.0,
    "any_prompt_share": 0.0,
    "prompt_start": "tail",
}


def dt(sheet: Sheet, d4rl: D4RL) -> None:
    """Translate `dt`."""
    _transformer(sheet)
    envs.single_env(sheet, d4rl)
    envs.logged_data(sheet, d4rl, "dataset.data_dir_prefix", "policy.learn.dataset_path")
    if key := envs.rescaled_actions(sheet):
        sheet.refuse(
            key, "means that the logged torques are halved. Double them in the file, and set it to False."
        )
    context = sheet.value_of("policy.context_length")
    sheet.expect(
        "dataset.context_len", context, context, f"It trains on the {context} steps that it acts on."
    )
    common.no_collecting(sheet)
    common.evaluation(sheet)
    common.open_length(sheet, "The length", "pipeline.train_iter", _ITER)
    common.schedule(sheet)
    sheet.ignore("the format is told from the file", "dataset.env_type")


def prompt_dt(sheet: Sheet, d4rl: D4RL) -> None:
    """Translate `promptdt`, whose `max_len` is the length of both the history and the prompt."""
    _transformer(sheet)
    sheet.copy("policy.max_len", "policy.prompt_length", 20)
    context = sheet.value_of("policy.context_length")
    sheet.expect("policy.max_len", context, context, f"It trains on the {context} steps that it acts on.")
    keys = "policy.model.use_prompt", "dataset.need_prompt"
    sheet.put("policy.use_prompt", all([sheet.flag(keys[0], False), sheet.flag(keys[1], True)]), *keys)
    key = "dataset.stochastic_prompt"
    sheet.put("dataset.best_episodes", 0.05 if sheet.flag(key, False) else 1, key)
    for name, value in _PLAIN_PROMPT_DT.items():
        sheet.put(f"policy.{name}", value)
    meta.task_family(sheet, _ITER)
    common.schedule(sheet)
    sheet.ignore(UNREAD, "policy.learn.gradient_accumulate_every")


def _transformer(sheet: Sheet) -> None:
    # DI-engine's model has no defaults for these.
    sizes = {"h_dim": "width", "n_blocks": "layers", "n_heads": "heads", "drop_p": "dropout"}
    required = {f"policy.model.{theirs}": f"policy.model.{ours}" for theirs, ours in sizes.items()}
    required |= {
        "policy.model.context_len": "policy.context_length",
        "policy.rtg_target": "policy.target_return",
    }
    for theirs, ours in required.items():
        if theirs in sheet.given:
            sheet.copy(theirs, ours, None)
        elif ours not in sheet.changes:
            sheet.refuse(theirs, "is missing, and DI-engine has no default for it either. Give it a value.")
    sheet.put("policy.model.activation", "gelu")
    key = "dataset.rtg_scale" if sheet.get("dataset.rtg_scale") else "policy.rtg_scale"
    sheet.copy(key, "policy.return_scale", 1000)
    scale = sheet.get(key, 1000)
    sheet.expect(
        "policy.rtg_scale", 1000, scale, f"Returns are divided by {scale} when acting, as in training."
    )
    # Its data loader takes the first, and its learner the second.
    key = "policy.learn.batch_size" if "policy.learn.batch_size" in sheet.given else "policy.batch_size"
    sheet.copy(key, "policy.learn.batch_size", 64)
    sheet.copy("policy.learning_rate", "policy.learn.learning_rate", 1e-4)
    sheet.copy("policy.wt_decay", "policy.learn.weight_decay", 1e-4)
    sheet.copy("policy.warmup_steps", "policy.learn.warmup_iter", 10_000)
    sheet.copy("policy.clip_grad_norm_p", "policy.learn.max_grad_norm", 0.25)
    sheet.ignore("the statistics come from the data", "policy.state_mean", "policy.state_std")
    sheet.ignore("episodes run to the env's time limit", "policy.max_eval_ep_len", "*.max_timestep")
    unused = (
        "weight_decay context_len stop_value env_name batch_size embed_dim n_blocks n_heads dropout_p nstep "
        "discount_factor kappa min_q_weight target_update_freq num_eval_ep num_updates_per_iter "
        "learn.learning_rate learn.kappa learn.min_q_weight learn.target_update_freq"
    )
    sheet.ignore(UNREAD, "env.env_name", *(f"policy.{n}" for n in unused.split()))
