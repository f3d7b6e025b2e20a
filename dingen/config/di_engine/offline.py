"""TD3+BC, IQL and behaviour cloning."""

from dingen.config.di_engine import common, envs
from dingen.config.di_engine.envs import D4RL
from dingen.config.di_engine.sheet import UNREAD, Sheet

_REWARD_NORMS = {
    "iql_locomotion": {"return_range": 1000.0},
    "iql_antmaze": {"reward_shift": -1.0},
    "cql_antmaze": {"reward_scale": 4.0, "reward_shift": -2.0},
    "antmaze": {"reward_scale": 2.0, "reward_shift": -0.5},
}


def td3_bc(sheet: Sheet, d4rl: D4RL) -> None:
    """Translate `td3_bc`."""
    sheet.copy("policy.learn.alpha", "policy.alpha", 2.5)
    sheet.copy("policy.learn.learning_rate_actor", "policy.learn.learning_rate", 1e-3)
    sheet.copy("policy.learn.learning_rate_critic", "policy.critic_learning_rate", 1e-3)
    _actor_critic(sheet, d4rl, "regression", eval_freq=5000)
    every, rate = "policy.learn.actor_update_freq", "policy.learn.target_theta"
    sheet.put("policy.actor_every", sheet.count(every, 2), every)
    # There the targets move at every update, and here only with the actor.
    if 0 < (theta := sheet.number(rate, 0.005)) <= 1:
        sheet.put("policy.target_rate", round(1 - (1 - theta) ** sheet.count(every, 2), 12), rate, every)
    # Its loss adds this noise whatever `noise` says.
    sheet.copy("policy.learn.noise_sigma", "policy.target_noise", 0.2)
    low, high = (f"policy.learn.noise_range.{end}" for end in ("min", "max"))
    sheet.put("policy.target_noise_clip", limit := sheet.number(high, 0.5), high)
    sheet.expect(low, -0.5, -limit, f"The noise is clipped to ±{limit}.")
    if sheet.flag("policy.learn.noise", True):
        sheet.depart(
            "policy.learn.noise=True",
            "The target action gets its noise once, as in the paper. DI-engine adds it twice.",
        )
    sheet.put("policy.learn.max_grad_norm", 1.0)
    sheet.expect("policy.reward_batch_norm", False, False, "Rewards are not standardised in each batch.")
    sheet.choice("policy.action_space", "continuous", ["continuous"])


def iql(sheet: Sheet, d4rl: D4RL) -> None:
    """Translate `iql`, whose `tau` is the expectile and whose `beta` divides the advantage."""
    sheet.copy("policy.learn.tau", "policy.expectile", 0.7)
    key = "policy.learn.beta"
    sheet.put("policy.inverse_temperature", 1 / sheet.number(key, 1.0, positive=True), key)
    sheet.put("policy.max_weight", 20.0)
    sheet.copy("policy.learn.learning_rate_policy", "policy.learn.learning_rate", 3e-4)
    sheet.copy("policy.learn.learning_rate_q", "policy.critic_learning_rate", 3e-4)
    _actor_critic(sheet, d4rl, "reparameterization", eval_freq=1000)
    sheet.depart(
        "The algorithm",
        "It is the paper's, with target critics, one value network and a learned constant standard "
        "deviation. DI-engine's has no targets, two value networks, and clips the actor's gradient.",
    )
    if "policy.learn.init_w" in sheet.given:
        sheet.expect("policy.learn.init_w", None, None, "The last layers start as any other.")
    unused = "alpha auto_alpha log_space learning_rate_alpha num_actions with_lagrange lagrange_thresh"
    unused += " min_q_weight"
    sheet.ignore(UNREAD, *(f"policy.learn.{name}" for name in unused.split()))


def bc(sheet: Sheet, d4rl: D4RL) -> None:
    """Translate `bc`."""
    _steps(sheet, d4rl, eval_freq=1000)
    if sheet.flag("policy.continuous", False):
        sizes, keys = common.head(sheet, "actor_head", 64, more=1)
        loss = sheet.choice("policy.loss_type", "mse_loss", ("mse_loss", "l1_loss"))
        sheet.put("policy.error", "squared" if loss == "mse_loss" else "absolute", "policy.loss_type")
        sheet.expect("policy.model.action_space", "regression", "regression", "The action is regressed.")
        sheet.expect("policy.learn.tanh_mask", False, False, "Saturated actions count in the loss too.")
    else:
        encoder, key = common.encoder(sheet)
        sizes, keys = common.head(sheet, "head", encoder[-1])
        sizes, keys = encoder + sizes, (key, *keys)
        sheet.expect("policy.learn.ce_label_smooth", False, False, "Labels are not smoothed.")
        sheet.ignore("a softmax cancels the value stream", "policy.model.dueling")
    sheet.put("policy.model.hidden_sizes", sizes, *keys)
    common.activation(sheet, "policy.model")
    sheet.copy("policy.learn.batch_size", "policy.learn.batch_size", 32)
    sheet.copy("policy.learn.learning_rate", "policy.learn.learning_rate", 1e-5)
    key = "policy.learn.weight_decay"
    sheet.put(key, sheet.get(key, 1e-4) or 0.0, key)
    sheet.expect(
        "policy.learn.optimizer",
        "SGD",
        "Adam",
        "dingen trains with AdamW, at the same rate and weight decay. A rate tuned for SGD may not suit it.",
    )
    sheet.expect("policy.learn.lr_decay", False, False, "The rate is constant. See policy.learn.schedule.")
    steps = ("momentum", "decay_epoch", "decay_rate", "warmup_lr", "warmup_epoch")
    sheet.ignore("only for SGD or lr_decay", *(f"policy.learn.{name}" for name in steps))
    sheet.ignore("it only logs", "policy.learn.show_accuracy")


def _actor_critic(sheet: Sheet, d4rl: D4RL, action_space: str, eval_freq: int) -> None:
    common.actor_and_critics(sheet, 256, action_space)
    _steps(sheet, d4rl, eval_freq)
    envs.episode_ends(sheet, in_logs=True)
    if (name := sheet.get("env.reward_norm")) is None:
        return
    for key, value in _REWARD_NORMS.get(str(name), {}).items():
        sheet.put(f"policy.{key}", value, "env.reward_norm")
    if str(name) not in _REWARD_NORMS:
        sheet.depart(f"env.reward_norm={name!r}", "Rewards are left as they are. See policy.reward_scale.")


def _steps(sheet: Sheet, d4rl: D4RL, eval_freq: int) -> None:
    envs.single_env(sheet, d4rl)
    envs.logged_data(sheet, d4rl)
    if key := envs.rescaled_actions(sheet):
        sheet.put("policy.unit_actions", True, key)
    envs.standardised_observations(sheet)
    common.no_collecting(sheet)
    common.evaluation(sheet)
    common.epochs(sheet)
    common.schedule(sheet, eval_freq)
