"""Where each built-in component lives, so that listing and checking names need no torch."""

from dingen.registry import REGISTRIES

# By kind: each module with the names that it registers. A package stands for a module of each name in it.
MODULES = {
    "policy": {
        "policies.generative.": "flow_grpo grpo image_generator",
        "policies.meta.": "ad belief meta_dt metadiffuser prompt_dt",
        "policies.meta.contrastive.": "csro focal unicorn",
        "policies.offline.": "bc diffuser diffusion_bc dt fql iql rebrac td3bc",
        "policies.online.": "dppo ppo sable sac",
    },
    "model": {
        "models.": "mlp",
        "models.context.": "recurrent_context task_context task_encoder task_model",
        "models.denoisers.": "residual_mlp temporal_unet",
        "models.denoisers.transformer": "denoising_transformer",
        "models.images.autoencoders": "pixels rae",
        "models.images.denoisers": "ddt dit mmdit",
        "models.language.": "causal_lm",
        "models.sequence.": "history_transformer prompt_transformer sable_network",
    },
    "image_encoder": {"models.encoders.": "cnn pretrained"},
    "embedder": {
        "models.images.embedders": "label precomputed",
        "models.images.text_embedders": "qwen sd3 t5",
    },
    "process": {"diffusion.processes": "flow gaussian"},
    "sampler": {"diffusion.samplers": "ddim ddpm euler euler_maruyama"},
    "advantage": {"rl.advantages": "gae", "rl.group_advantages": "dr_grpo grpo leave_one_out mapo"},
    "reward": {
        "tasks.images.rewards": "classifier clip_similarity compressibility",
        "tasks.prompted.": "win_rate",
        "tasks.text.rewards": "exact_match format length numeric_answer",
    },
    "dataset": {
        "tasks.dataset": "file",
        "tasks.episodes.": "meta_traj",
        "tasks.images.files": "images",
        "tasks.prompted.dataset": "prompts",
    },
    "format": {
        "data.formats.": "minari npz",
        "data.formats.hdf5.": "d3rlpy d4rl macaw",
        "data.formats.hdf5.di_engine": "di-engine meta_traj",
        "data.formats.native": "dingen",
        "data.formats.pickles": "npy pickle",
        "data.formats.robots.": "lerobot robomimic",
        "data.formats.robots.replay_buffer": "zarr",
        "data.formats.tables.": "csv parquet",
        "data.formats.tables.json_lines": "jsonl",
    },
    "collector": {"sources.": "dataset mixed on_policy replay", "tasks.prompted.": "groups"},
    "env": {
        "tasks.control.": "d4rl",
        "tasks.control.petting_zoo": "pettingzoo",
        "tasks.control.single": "gym",
        "tasks.images.task": "images",
        "tasks.logs.task": "logs",
        "tasks.text.task": "prompts",
    },
    "evaluator": {
        "tasks.control.": "adaptation episodes finetune meta",
        "tasks.images.evaluator": "images",
        "tasks.logs.": "action_error fqe",
        "tasks.text.": "answers",
    },
    "pipeline": {
        "modes.": "benchmark collect",
        "modes.distributed": "distributed_pipeline",
        "modes.evaluate": "eval",
        "modes.sebulba": "sebulba_pipeline",
        "modes.serial": "serial_pipeline",
    },
    "logger": {"run.loggers": "jsonl tensorboard", "run.trackers": "mlflow wandb"},
    "hook": {"train.hooks": "evaluate log progress save", "train.stopping": "stop_at_score"},
}

for kind, modules in MODULES.items():
    for module, names in modules.items():
        for name in names.split():
            REGISTRIES[kind].declare(name, f"dingen.{module}{name if module.endswith('.') else ''}")
