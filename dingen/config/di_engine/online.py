"""SAC and PPO."""

import math

from dingen.config.di_engine import common, envs
from dingen.config.di_engine.envs import D4RL
from dingen.config.di_engine.sheet import UNREAD, Sheet

_ENV_STEPS = 1_000_000
_SAMPLES, _ENVS = "policy.collect.n_sample", "env.collector_env_num"


def sac(sheet: Sheet, d4rl: D4RL) -> None:
    """Translate `sac`."""
    sheet.copy("policy.learn.learning_rate_policy", "policy.learn.learning_rate", 3e-4)
    sheet.copy("policy.learn.learning_rate_q", "policy.critic_learning_rate", 3e-4)
    common.actor_and_critics(sheet, 64, "reparameterization")
    _temperature(sheet)
    _live_env(sheet, d4rl)
    envs.standardised_observations(sheet)
    # Updates follow each step of all envs here, so the number of envs gives way to keep updates per step.
    key = "policy.learn.update_per_collect"
    updates, samples, count = sheet.count(key, 1), sheet.count(_SAMPLES, 1), sheet.count(_ENVS, 1)
    if count * updates % samples:
        wanted, count = count, samples // math.gcd(samples, updates)
        sheet.depart(f"{_ENVS}={wanted}", f"{count} envs are stepped, which keeps the updates for each step.")
    sheet.put("collector.env_num", count, _ENVS)
    sheet.put("collector.iters_per_step", count * updates // samples, key, _SAMPLES)
    sheet.copy("policy.random_collect_size", "collector.random_steps", 10_000)
    sheet.copy("policy.other.replay_buffer.replay_buffer_size", "collector.capacity", 1_000_000)
    sheet.expect("policy.learn.value_network", False, False, "There is no value network.")
    if "policy.learn.init_w" in sheet.given:
        sheet.expect("policy.learn.init_w", None, None, "The last layers start as any other.")
    sheet.ignore(UNREAD, "policy.learn.reparameterization")
    common.open_length(sheet, "The length", "pipeline.env_step", _ENV_STEPS)
    common.schedule(sheet)


def _temperature(sheet: Sheet) -> None:
    sheet.copy("policy.learn.alpha", "policy.initial_temperature", 0.2)
    rate, target, space = (
        f"policy.learn.{key}" for key in ("learning_rate_alpha", "target_entropy", "log_space")
    )
    sheet.put(
        "policy.learn_temperature",
        learns := sheet.flag("policy.learn.auto_alpha", True),
        "policy.learn.auto_alpha",
    )
    if not learns:
        sheet.ignore("the temperature is fixed", rate, target, space)
        return
    sheet.copy(rate, "policy.temperature_learning_rate", 3e-4)
    sheet.expect(space, True, True, "The temperature is learned by its logarithm.")
    if sheet.get(target) is None:
        return
    key = "policy.model.action_shape"
    sizes = shape if isinstance(shape := sheet.get(key), list) else [shape]
    if all(type(size) is int and size > 0 for size in sizes):
        sheet.put("policy.entropy_per_action", sheet.number(target, -1) / math.prod(sizes), target, key)
    else:
        sheet.refuse(key, f"should be the number of an action's entries, but it is {shape!r}.")


def ppo(sheet: Sheet, d4rl: D4RL) -> None:
    """Translate `ppo`. One iteration here is a rollout, and there a minibatch."""
    for ours in ("policy.learn.learning_rate", "policy.critic_learning_rate"):
        sheet.copy("policy.learn.learning_rate", ours, 3e-4)
    # Its loss clips the value by the same range.
    for ours in ("policy.clip", "policy.value_clip"):
        sheet.copy("policy.learn.clip_ratio", ours, 0.2)
    sheet.copy("policy.learn.entropy_weight", "policy.entropy_weight", 0.0)
    sheet.copy("policy.learn.adv_norm", "policy.standardise_advantages", True)
    sheet.copy("policy.collect.discount_factor", "policy.advantage.discount", 0.99)
    sheet.copy("policy.collect.gae_lambda", "policy.advantage.trace_decay", 0.95)
    sheet.copy("env.norm_obs.use_norm", "policy.track_observations", False)
    key = "policy.learn.value_norm"
    sheet.put("policy.scale_rewards", scales := sheet.flag(key, True), key)
    if scales:
        sheet.depart(
            f"{key}=True", "The running scale of returns divides the rewards, not the value targets."
        )
    sheet.expect("policy.recompute_adv", True, False, "Advantages are computed once for each rollout.")
    key = "policy.learn.grad_clip_type"
    if sheet.get(key, "clip_norm") == "clip_norm":
        sheet.copy("policy.learn.grad_clip_value", "policy.learn.max_grad_norm", 0.5)
    else:
        sheet.expect(key, None, None, "Gradients are not clipped. See policy.learn.max_grad_norm.")
        sheet.ignore("gradients are not clipped", "policy.learn.grad_clip_value")
    _ppo_networks(sheet)
    _live_env(sheet, d4rl)
    common.schedule(sheet, per_iteration=_rollouts(sheet))
    _ppo_length(sheet)
    sheet.ignore(
        UNREAD,
        *("policy.learn.update_per_collect", "policy.collect.collector_env_num", "policy.continuous"),
        *("policy.other.*", "policy.nstep_return"),
    )


def _rollouts(sheet: Sheet) -> int:
    """Translate the collector, and return the minibatches in one iteration."""
    if _SAMPLES not in sheet.given:
        sheet.refuse(_SAMPLES, "is missing. Give the steps in one rollout, over all envs.")
    samples, count = sheet.count(_SAMPLES, 2048), sheet.count(_ENVS, 1)
    key, batch = "policy.learn.epoch_per_collect", "policy.learn.batch_size"
    sheet.put("collector.env_num", count, _ENVS)
    sheet.put("collector.rollout_length", length := math.ceil(samples / count), _SAMPLES, _ENVS)
    if samples % count:
        sheet.depart(f"{_SAMPLES}={samples}", f"A rollout has {length * count} steps, as many from each env.")
    sheet.put("collector.epochs", passes := sheet.count(key, 10), key)
    sheet.put(batch, size := sheet.count(batch, 64), batch)
    return passes * max(samples // size, 1)


def _ppo_networks(sheet: Sheet) -> None:
    encoder, key = common.encoder(sheet)
    for name, model in (("actor", "policy.model"), ("critic", "policy.critic_model")):
        sizes, keys = common.head(sheet, f"{name}_head", 64)
        sheet.put(f"{model}.hidden_sizes", encoder + sizes, key, *keys)
    common.activation(sheet, "policy.model", "policy.critic_model")
    sheet.expect("policy.model.share_encoder", True, False, "The actor and the critic each have their own.")
    sheet.ignore("the critic has its own optimiser", "policy.learn.value_weight")
    key = "policy.learn.ppo_param_init"
    sheet.expect(key, True, False, "The weights do not start orthogonal.")
    spaces = [
        sheet.choice(f"{at}.action_space", "discrete", ("discrete", "continuous"))
        for at in ("policy", "policy.model")
    ]
    if "continuous" in spaces:
        sheet.put("policy.initial_std", math.exp(-0.5) if sheet.flag(key, True) else 1.0, key)
        sheet.expect("policy.model.bound_type", None, "tanh", "The mean action always passes through tanh.")
        sheet.expect(
            "policy.model.sigma_type",
            "independent",
            "independent",
            "The standard deviation is a learned constant.",
        )


def _ppo_length(sheet: Sheet) -> None:
    section = "policy.learn.lr_scheduler"
    if sheet.under(section):
        rollouts, floor = f"{section}.epoch_num", f"{section}.min_lr_lambda"
        if rollouts not in sheet.given:
            sheet.refuse(rollouts, "is missing. Give the rollouts over which the learning rate falls.")
        sheet.put("policy.learn.schedule", "linear", floor)
        sheet.expect(floor, 0, 0, "The learning rate falls all the way to 0.")
        if common.has_length(sheet):
            sheet.depart(rollouts, "The learning rate falls over the length that the run was given.")
        else:
            sheet.put("pipeline.train_iter", sheet.count(rollouts, 1), rollouts)
    else:
        common.open_length(sheet, "The length", "pipeline.env_step", _ENV_STEPS)


def _live_env(sheet: Sheet, d4rl: D4RL) -> None:
    envs.single_env(sheet, d4rl)
    envs.episode_ends(sheet, in_logs=False)
    common.evaluation(sheet)
    sheet.expect("policy.collect.unroll_len", 1, 1, "A sample is one step.")
    for key in ("policy.collect.model_path", "policy.expert_random_collect_size"):
        sheet.expect(key, None, None, "No expert is loaded, as it would be for SQIL. Only the env teaches.")
    sheet.ignore(
        "data is written by -m collect",
        *(f"policy.collect.{name}" for name in ("save_path", "state_dict_path", "data_type")),
    )
