"""Diffuser and MetaDiffuser."""

from dingen.config.di_engine import common, envs, meta
from dingen.config.di_engine.envs import D4RL
from dingen.config.di_engine.sheet import PLUMBING, UNREAD, Sheet

_PLAN = "policy.model.diffuser_model_cfg"
# DI-engine evaluates once an epoch at most, and planning a few episodes takes as long as this many updates.
_LEAST_EVAL_GAP = 10_000


def diffuser(sheet: Sheet, d4rl: D4RL) -> None:
    """Translate `pd`."""
    _planner(sheet, candidates=64)
    sheet.choice("policy.model.diffuser_model", "GaussianDiffusion", ["GaussianDiffusion"])
    if sheet.get("policy.model.value_model", "ValueDiffusion") is None:
        sheet.refuse(
            "policy.model.value_model",
            "is None, so DI-engine plans to a maze's goal and follows the plan with a controller. dingen's "
            "Diffuser plans by a value. Set it to 'ValueDiffusion' to train that.",
        )
    sheet.under("policy.model.value_model_cfg")
    sheet.depart(
        "policy.model.value_model_cfg",
        "The value is an MLP on nearly clean plans (policy.value_model), not half a U-Net on noised ones. It "
        "trains throughout, and lets a truncated episode go on at its mean reward.",
    )
    sheet.put("policy.value_model.hidden_sizes", [256, 256])
    scale, unit = "policy.model.scale", "env.returns_scale"
    sheet.put(
        "policy.guide.weight", sheet.number(scale, 0.1) / sheet.number(unit, 1.0, positive=True), scale, unit
    )
    sheet.put("policy.guide.standardised", False)
    sheet.expect("env.normed", False, False, "The guide's weight is for returns in their own units.")
    key, penalty = "policy.learn.discount_factor", "env.termination_penalty"
    sheet.put("policy.discount", discount := sheet.number(key, 0.99, positive=True), key)
    # There it joins the last reward, and here it follows one step later.
    value = sheet.number(penalty, 0) / discount if sheet.get(penalty) else 0.0
    sheet.put("policy.termination_value", value, penalty)
    horizon = sheet.value_of("policy.horizon")
    sheet.expect("env.horizon", horizon, horizon, f"Plans have {horizon} steps.")
    sheet.expect("env.use_padding", False, False, "No plan that it learns from runs past its episode's end.")
    envs.single_env(sheet, d4rl)
    envs.logged_data(sheet, d4rl)
    common.no_collecting(sheet)
    common.evaluation(sheet)
    common.epochs(sheet, 60_000)
    sheet.ignore(
        PLUMBING,
        *("env.max_path_length", "env.include_returns", "policy.learn.include_returns"),
    )
    sheet.expect(
        f"{_PLAN}.model_cfg.returns_condition", False, False, "Plans are not conditioned on a return."
    )


def metadiffuser(sheet: Sheet, d4rl: D4RL) -> None:
    """Translate `metadiffuser`."""
    _planner(sheet, candidates=1)
    sheet.copy("policy.model.dim", "policy.context_model.size", 32)
    key = "policy.model.encoder_horizon"
    sheet.copy(key if key in sheet.given else f"{_PLAN}.horizon", "policy.context_length", 80)
    sheet.copy(f"{_PLAN}.model_cfg.condition_dropout", "policy.diffusion.condition_dropout", 0.1)
    sheet.copy(f"{_PLAN}.condition_guidance_w", "policy.diffusion.guidance_weight", 1.0)
    sheet.copy("policy.model.scale", "policy.guide.dynamics_weight", 1.0)
    plain = {"diffusion.sampling_steps": None, "diffusion.temperature": 1.0, "return_margin": None}
    for name, value in (plain | {"hide_task_marks": False}).items():
        sheet.put(f"policy.{name}", value)
    sheet.under("policy.model.reward_cfg")
    sheet.depart(
        "policy.model.reward_cfg",
        "The encoder and the reward and dynamics models are dingen's (policy.context_model), and train in a "
        "stage before the denoiser. The guide raises the reward by policy.guide.reward_weight.",
    )
    if sheet.get("policy.learn.warm_batch_size") is not None:
        sheet.depart("policy.learn.warm_batch_size", "No gradient step is taken on a test task's data.")
    meta.task_family(sheet, common.PAPER_ITER)
    sheet.ignore("plans are always conditioned on the task", "*.returns_condition")
    sheet.ignore(f"{_PLAN}.horizon is the length of a plan", "policy.max_len", "policy.model.horizon")
    sheet.ignore(
        UNREAD,
        *("dataset.rtg_scale", "dataset.stochastic_prompt", "dataset.need_prompt"),
    )


def _planner(sheet: Sheet, candidates: int) -> None:
    _denoiser(sheet)
    sheet.copy("policy.learn.plan_batch_size", "policy.candidates", candidates)
    sheet.copy("policy.model.n_guide_steps", "policy.guide.steps", 2)
    sheet.expect("policy.model.t_stopgrad", 2, 0, "The guide acts in the last denoising steps too.")
    sheet.expect("policy.model.scale_grad_by_std", True, True, "The guide's steps shrink with the noise.")
    sheet.copy("policy.learn.learning_rate", "policy.learn.learning_rate", 3e-4)
    key, batch = "policy.learn.gradient_accumulate_every", "policy.learn.batch_size"
    parts = sheet.count(key, 2)
    sheet.put(batch, sheet.count(batch, 100) * parts, batch, key)
    # Its average moves once in so many batches, and dingen's at each update.
    weight, every, start = (
        f"policy.learn.{name}" for name in ("target_weight", "update_target_freq", "step_start_update_target")
    )
    decay = min(sheet.number(weight, 0.995, positive=True), 1) ** (parts / sheet.count(every, 10))
    sheet.put("policy.learn.ema_decay", decay, weight, every)
    sheet.put("policy.learn.ema_warmup_iter", sheet.count(start, 2000, least=0) // parts, start)
    if sheet.get("policy.learn.value_step") is not None:
        sheet.depart("policy.learn.value_step", "It does not end the training of the guide's model.")
    common.schedule(sheet, per_iteration=parts, least_gap=_LEAST_EVAL_GAP)


def _denoiser(sheet: Sheet) -> None:
    network = f"{_PLAN}.model_cfg"
    sheet.choice(f"{_PLAN}.model", "DiffusionUNet1d", ("DiffusionUNet1d", "TemporalUnet"))
    sheet.put("policy.model.type", "temporal_unet", f"{_PLAN}.model")
    sheet.depart(f"{_PLAN}.model", "dingen's U-Net has one residual block where DI-engine's has two.")
    sheet.copy(f"{network}.dim", "policy.model.width", 32)
    sheet.copy(f"{network}.dim_mults", "policy.model.multipliers", [1, 2, 4, 8])
    key = f"{network}.kernel_size"
    sheet.put("policy.model.kernel_radius", sheet.count(key, 5) // 2, key)
    sheet.expect(f"{network}.attention", False, False, "The U-Net has no attention.")
    sheet.expect(f"{network}.calc_energy", False, False, "The U-Net predicts directly, not by an energy.")
    sheet.copy(f"{_PLAN}.horizon", "policy.horizon", 80)
    sheet.copy(f"{_PLAN}.n_timesteps", "policy.diffusion.process.steps", 1000)
    key = f"{_PLAN}.predict_epsilon"
    sheet.put("policy.diffusion.process.prediction", "noise" if sheet.flag(key, True) else "sample", key)
    sheet.copy(f"{_PLAN}.action_weight", "policy.first_action_weight", 10 if sheet.algorithm == "pd" else 1)
    sheet.expect(f"{_PLAN}.loss_discount", 1, 1, "Later steps of a plan count as much as earlier ones.")
    usual, key = "GaussianNormalizer", f"{_PLAN}.clip_denoised"
    sheet.expect(
        "policy.normalizer", usual, usual, "Observations are standardised, and actions scaled to ±1."
    )
    sheet.expect(key, False, False, "Plans are not clipped, since standardised states exceed ±1.")
