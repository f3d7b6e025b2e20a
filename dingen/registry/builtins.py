"""Where each built-in component lives, so that listing and checking names need no torch."""

from dingen.registry import REGISTRIES

MODULES = {
    "policy": {
        name: f"policies.{name}"
        for name in (
            "bc",
            "belief",
            "diffuser",
            "diffusion_bc",
            "dppo",
            "dt",
            "flow_grpo",
            "grpo",
            "image_generator",
            "iql",
            "metadiffuser",
            "ppo",
            "prompt_dt",
            "sable",
            "sac",
            "td3bc",
        )
    },
    "model": {
        "causal_lm": "models.causal_lm",
        "denoising_transformer": "models.denoising_transformer",
        "mlp": "models.mlp",
        "residual_mlp": "models.residual_mlp",
        "sable_network": "models.sable_network",
        "task_context": "models.task_context",
        "task_encoder": "models.task_encoder",
        "task_model": "models.task_model",
        "temporal_unet": "models.temporal_unet",
        "prompt_transformer": "models.prompt_transformer",
        **dict.fromkeys(("ddt", "dit", "mmdit"), "models.image_denoisers"),
        **dict.fromkeys(("pixels", "rae"), "models.autoencoders"),
    },
    "embedder": {
        **dict.fromkeys(("label", "precomputed"), "models.embedders"),
        **dict.fromkeys(("qwen", "sd3", "t5"), "models.text_embedders"),
    },
    "process": dict.fromkeys(("gaussian", "flow"), "diffusion.processes"),
    "sampler": dict.fromkeys(("ddpm", "ddim", "euler", "euler_maruyama"), "diffusion.samplers"),
    "advantage": {
        "gae": "rl.advantages",
        **dict.fromkeys(("dr_grpo", "grpo", "leave_one_out", "mapo"), "rl.group_advantages"),
    },
    "reward": {
        **dict.fromkeys(("exact_match", "format", "length", "numeric_answer"), "rewards.text"),
        **dict.fromkeys(("classifier", "clip_similarity", "compressibility"), "rewards.images"),
        "win_rate": "rewards.win_rate",
    },
    "dataset": {"images": "data.images.files", "meta_traj": "data.meta_traj", "prompts": "data.prompts"},
    "format": {
        **{
            name: f"data.formats.{name}"
            for name in ("csv", "d3rlpy", "d4rl", "macaw", "minari", "npz", "parquet")
        },
        **dict.fromkeys(("di-engine", "meta_traj"), "data.formats.di_engine"),
        "dingen": "data.formats.native",
        "jsonl": "data.formats.json_lines",
        **dict.fromkeys(("npy", "pickle"), "data.formats.pickles"),
    },
    "collector": {"groups": "sources.groups", "on_policy": "sources.on_policy", "replay": "sources.replay"},
    "env": {
        "d4rl": "envs.d4rl",
        "gym": "envs.single",
        "images": "rewards.image_task",
        "logs": "data.logs",
        "pettingzoo": "envs.petting_zoo",
        "prompts": "rewards.prompt_task",
    },
    "evaluator": {
        "action_error": "evaluators.action_error",
        "adaptation": "evaluators.adaptation",
        "answers": "evaluators.answers",
        "episodes": "evaluators.episodes",
        "finetune": "pipelines.finetune_evaluator",
        "images": "evaluators.images",
        "meta": "evaluators.meta",
    },
    "pipeline": {
        "serial_pipeline": "pipelines.serial",
        "distributed_pipeline": "pipelines.distributed",
        "sebulba_pipeline": "pipelines.sebulba",
        "benchmark": "pipelines.benchmark",
        "collect": "pipelines.collect",
        "eval": "pipelines.evaluate",
    },
    "logger": dict.fromkeys(("jsonl", "tensorboard"), "run.loggers"),
    "hook": dict.fromkeys(("evaluate", "log", "save", "progress"), "pipelines.hooks"),
}

for kind, modules in MODULES.items():
    for name, module in modules.items():
        REGISTRIES[kind].declare(name, f"dingen.{module}")
