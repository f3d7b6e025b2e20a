"""A small config for each registered policy."""

from pathlib import Path

import dingen
from dingen.modes.assembly import assemble
from dingen.modes.launch import plan
from dingen.prompts import ImageSpec, TextSpec
from dizoo.recipes import plain_metadiffuser, plain_prompt_dt
from tests.support.images import image_config, tiny_rae
from tests.support.language import language_config, write_tiny_model
from tests.support.toy import toy_config


def weights_of(name):
    """With the settings that release 1 stored, where a default has changed since."""
    config, plain = small_config(name), {"prompt_dt": plain_prompt_dt, "metadiffuser": plain_metadiffuser}
    overrides = {"policy": plain[name]().policy} if name in plain else {}
    overrides |= {"policy.model.width": 256} if name == "metadiffuser" else {}
    (job,) = plan("serial_pipeline", config, [], overrides, None, False)
    weights = assemble(job.config, to_train=False).policy.state_dict()
    return " ".join(f"{key}{list(weights[key].shape)}".replace(" ", "") for key in sorted(weights))


def small_config(name, **settings):
    """A policy that must start from another is given a run of that one."""
    policy, env = dingen.POLICY_REGISTRY.get(name), settings.pop("env", None)
    if policy.needs_pretraining:
        shared = {key: settings[key] for key in ("diffusion", "model") if key in settings}
        start = dingen.serial_pipeline(small_config(policy.starts_from[0], **shared), train_iter=2)
        settings["init_from"] = str(start.run_dir)
    if policy.spec_type is TextSpec:
        return language_config(write_tiny_model(Path("tiny")), **settings)
    settings["learn"] = {"batch_size": 6, "max_grad_norm": 1.0, "ema_decay": 0.9, "schedule": "cosine"}
    if policy.spec_type is ImageSpec:
        return image_config(
            type=name, **settings | ({"autoencoder": tiny_rae()} if "decoder" in settings else {})
        )
    config = toy_config() | {"policy": {"type": name, **settings}, "evaluator": {"episodes_per_task": 1}}
    if policy.default_evaluator == "adaptation":
        config["evaluator"] = {"trials_per_task": 1}
    if env is not None:
        config["env"] = {"type": "relay", "import_names": ["tests.support.team"], **env}
    if issubclass(policy, dingen.OnPolicy):
        config["collector"] = {"env_num": 2, "rollout_length": 3, "epochs": 1}
    elif policy.online:
        config["collector"] = {"random_steps": 16}
    return config
