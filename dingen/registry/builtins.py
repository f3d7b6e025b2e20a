"""Where each built-in component lives, so that listing and checking names need no torch."""

from dingen.registry import REGISTRIES

MODULES = {
    "policy": {
        "metadiffuser": "policies.metadiffuser",
        "prompt_dt": "policies.prompt_dt",
        "sac": "policies.sac",
    },
    "model": {
        "denoising_transformer": "models.denoising_transformer",
        "mlp": "models.mlp",
        "residual_mlp": "models.residual_mlp",
        "task_context": "models.task_context",
        "temporal_unet": "models.temporal_unet",
        "prompt_transformer": "models.prompt_transformer",
    },
    "process": dict.fromkeys(("gaussian", "flow"), "diffusion.processes"),
    "sampler": dict.fromkeys(("ddpm", "ddim", "euler", "euler_maruyama"), "diffusion.samplers"),
    "dataset": {"meta_traj": "data.meta_traj"},
    "collector": {"replay": "pipelines.replay_collector"},
    "env": {"logs": "data.logs"},
    "evaluator": {
        "action_error": "evaluators.action_error",
        "finetune": "pipelines.finetune_evaluator",
        "meta": "evaluators.meta",
    },
    "pipeline": {
        "serial_pipeline": "pipelines.serial",
        "collect": "pipelines.collect",
        "eval": "pipelines.evaluate",
    },
    "hook": dict.fromkeys(("evaluate", "log", "save", "progress"), "pipelines.hooks"),
}

for kind, modules in MODULES.items():
    for name, module in modules.items():
        REGISTRIES[kind].declare(name, f"dingen.{module}")
