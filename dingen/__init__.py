"""Decision making with generative models.

These names are the whole public API. Each is imported when it is first used, so that importing
dingen does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

_NAMES_BY_MODULE = {
    "config.base": ["Section", "part"],
    "data.convert": ["save_dataset"],
    "tasks.episodes.dataset": ["Dataset", "TrainingData"],
    "data.formats.base": ["Format", "ReadOptions"],
    "tasks.images.store": ["ImageDataset", "Images"],
    "data.load": ["load_dataset"],
    "tasks.prompted.dataset": ["Prompt", "PromptDataset"],
    "data.store": ["EpisodeStore"],
    "data.transitions": ["Transitions"],
    "data.windows": ["Batch", "Windows"],
    "diffusion.diffusion": ["Diffusion", "DiffusionConfig", "Request"],
    "diffusion.guidance": ["Fixed", "Guide"],
    "diffusion.processes": ["Process"],
    "diffusion.samplers": ["DiffusionSampler"],
    "envs.episode": ["Episode"],
    "envs.family": ["Gauge", "TaskFamily"],
    "envs.multi_agent": ["MultiAgentEnv", "TeamStep"],
    "tasks.control.petting_zoo": ["PettingZooTask"],
    "envs.spec": ["Spec"],
    "errors": ["TrainingError", "UserError"],
    "tasks.evaluator": ["Evaluator"],
    "run.evaluation": ["Chart", "Evaluation", "Picture", "Series"],
    "models.base": ["Model", "VectorModel"],
    "models.denoisers.base": ["Denoiser"],
    "models.images.embedders": ["Embedded", "Embedder"],
    "models.images.denoisers": ["ImageDenoiser"],
    "modes.base": ["Job", "Pipeline"],
    "testing": ["check_policy"],
    "modes.launch": ["serial_pipeline"],
    "train.loop": ["Hook", "Training"],
    "sources.base": ["Collector"],
    "policies.actor": ["Actor", "Briefing", "Portable", "StatelessActor"],
    "policies.base": ["Policy"],
    "policies.context_actor": ["ContextActor"],
    "policies.on_policy": ["ActorCritic", "Choice", "OnPolicy"],
    "policies.updates": ["Loss", "Stage", "Target", "Update"],
    "registry": [
        "ADVANTAGE_REGISTRY",
        "COLLECTOR_REGISTRY",
        "CONFIG_REGISTRY",
        "DATASET_REGISTRY",
        "EMBEDDER_REGISTRY",
        "ENV_REGISTRY",
        "EVALUATOR_REGISTRY",
        "FORMAT_REGISTRY",
        "HOOK_REGISTRY",
        "LOGGER_REGISTRY",
        "MODEL_REGISTRY",
        "PIPELINE_REGISTRY",
        "POLICY_REGISTRY",
        "PROCESS_REGISTRY",
        "REWARD_REGISTRY",
        "SAMPLER_REGISTRY",
    ],
    "tasks.prompted.reward": ["Responses", "Reward", "Scores"],
    "rl.advantages": ["StepAdvantage"],
    "rl.group_advantages": ["GroupAdvantage"],
    "rl.surrogate": ["clipped_surrogate"],
    "run.loggers": ["Logger"],
    "run.restore": ["load_policy"],
    "run.result": ["Result"],
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = sorted(_MODULES)

if TYPE_CHECKING:
    from dingen.config.base import Section, part
    from dingen.data.convert import save_dataset
    from dingen.tasks.episodes.dataset import Dataset, TrainingData
    from dingen.data.formats.base import Format, ReadOptions
    from dingen.tasks.images.store import ImageDataset, Images
    from dingen.data.load import load_dataset
    from dingen.tasks.prompted.dataset import Prompt, PromptDataset
    from dingen.data.store import EpisodeStore
    from dingen.data.transitions import Transitions
    from dingen.data.windows import Batch, Windows
    from dingen.diffusion.diffusion import Diffusion, DiffusionConfig, Request
    from dingen.diffusion.guidance import Fixed, Guide
    from dingen.diffusion.processes import Process
    from dingen.diffusion.samplers import DiffusionSampler
    from dingen.envs.episode import Episode
    from dingen.envs.family import Gauge, TaskFamily
    from dingen.envs.multi_agent import MultiAgentEnv, TeamStep
    from dingen.tasks.control.petting_zoo import PettingZooTask
    from dingen.envs.spec import Spec
    from dingen.errors import TrainingError, UserError
    from dingen.tasks.evaluator import Evaluator
    from dingen.run.evaluation import Chart, Evaluation, Picture, Series
    from dingen.models.base import Model, VectorModel
    from dingen.models.denoisers.base import Denoiser
    from dingen.models.images.embedders import Embedded, Embedder
    from dingen.models.images.denoisers import ImageDenoiser
    from dingen.modes.base import Job, Pipeline
    from dingen.testing import check_policy
    from dingen.modes.launch import serial_pipeline
    from dingen.train.loop import Hook, Training
    from dingen.policies.actor import Actor, Briefing, Portable, StatelessActor
    from dingen.policies.base import Policy
    from dingen.policies.context_actor import ContextActor
    from dingen.policies.on_policy import ActorCritic, Choice, OnPolicy
    from dingen.policies.updates import Loss, Stage, Target, Update
    from dingen.registry import (
        ADVANTAGE_REGISTRY,
        COLLECTOR_REGISTRY,
        CONFIG_REGISTRY,
        DATASET_REGISTRY,
        EMBEDDER_REGISTRY,
        ENV_REGISTRY,
        EVALUATOR_REGISTRY,
        FORMAT_REGISTRY,
        HOOK_REGISTRY,
        LOGGER_REGISTRY,
        MODEL_REGISTRY,
        PIPELINE_REGISTRY,
        POLICY_REGISTRY,
        PROCESS_REGISTRY,
        REWARD_REGISTRY,
        SAMPLER_REGISTRY,
    )
    from dingen.tasks.prompted.reward import Responses, Reward, Scores
    from dingen.rl.advantages import StepAdvantage
    from dingen.rl.group_advantages import GroupAdvantage
    from dingen.rl.surrogate import clipped_surrogate
    from dingen.run.loggers import Logger
    from dingen.run.restore import load_policy
    from dingen.run.result import Result
    from dingen.sources.base import Collector
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'dingen' has no attribute '{name}'")
        return getattr(importlib.import_module(f"dingen.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
