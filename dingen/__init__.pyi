from .config.base import Section as Section, part as part
from .data.convert import save_dataset as save_dataset
from .data.formats.base import Format as Format, ReadOptions as ReadOptions
from .data.load import load_dataset as load_dataset
from .data.store import EpisodeStore as EpisodeStore
from .data.training import TrainingData as TrainingData
from .data.transitions import Transitions as Transitions
from .data.windows import Batch as Batch, Sampler as Sampler, Windows as Windows
from .diffusion.diffusion import (
    Diffusion as Diffusion,
    DiffusionConfig as DiffusionConfig,
    Request as Request,
)
from .diffusion.guidance import Fixed as Fixed, Guide as Guide
from .diffusion.processes import Process as Process
from .diffusion.samplers import DiffusionSampler as DiffusionSampler
from .envs.episode import Episode as Episode
from .envs.family import Gauge as Gauge
from .envs.multi_agent import MultiAgentEnv as MultiAgentEnv, TeamStep as TeamStep
from .envs.spec import Spec as Spec
from .errors import TrainingError as TrainingError, UserError as UserError
from .models.base import Model as Model, VectorModel as VectorModel
from .models.denoisers.base import Denoiser as Denoiser
from .models.encoders.base import ImageEncoder as ImageEncoder
from .models.images.denoisers import ImageDenoiser as ImageDenoiser
from .models.images.embedders import Embedded as Embedded, Embedder as Embedder
from .modes.base import Job as Job, Pipeline as Pipeline
from .modes.launch import serial_pipeline as serial_pipeline
from .policies.actor import (
    Actor as Actor,
    Briefing as Briefing,
    Portable as Portable,
    StatelessActor as StatelessActor,
)
from .policies.algorithm import Algorithm as Algorithm
from .policies.base import Policy as Policy
from .policies.context_actor import ContextActor as ContextActor
from .policies.on_policy import ActorCritic as ActorCritic, Choice as Choice, OnPolicy as OnPolicy
from .policies.updates import Loss as Loss, Stage as Stage, Target as Target, Update as Update
from .prompts import Prompt as Prompt, Responses as Responses
from .registry import (
    ADVANTAGE_REGISTRY as ADVANTAGE_REGISTRY,
    COLLECTOR_REGISTRY as COLLECTOR_REGISTRY,
    CONFIG_REGISTRY as CONFIG_REGISTRY,
    DATASET_REGISTRY as DATASET_REGISTRY,
    EMBEDDER_REGISTRY as EMBEDDER_REGISTRY,
    ENCODER_REGISTRY as ENCODER_REGISTRY,
    ENV_REGISTRY as ENV_REGISTRY,
    EVALUATOR_REGISTRY as EVALUATOR_REGISTRY,
    FORMAT_REGISTRY as FORMAT_REGISTRY,
    HOOK_REGISTRY as HOOK_REGISTRY,
    LOGGER_REGISTRY as LOGGER_REGISTRY,
    MODEL_REGISTRY as MODEL_REGISTRY,
    PIPELINE_REGISTRY as PIPELINE_REGISTRY,
    POLICY_REGISTRY as POLICY_REGISTRY,
    PROCESS_REGISTRY as PROCESS_REGISTRY,
    REWARD_REGISTRY as REWARD_REGISTRY,
    SAMPLER_REGISTRY as SAMPLER_REGISTRY,
)
from .rl.advantages import StepAdvantage as StepAdvantage
from .rl.group_advantages import GroupAdvantage as GroupAdvantage
from .rl.surrogate import clipped_surrogate as clipped_surrogate
from .run.evaluation import Chart as Chart, Evaluation as Evaluation, Picture as Picture, Series as Series
from .run.loggers import Logger as Logger
from .run.restore import load_policy as load_policy
from .run.result import Result as Result
from .sources.base import Collector as Collector
from .tasks.base import RunRequest as RunRequest, Task as Task
from .tasks.control.family import TaskFamily as TaskFamily
from .tasks.control.petting_zoo import PettingZooTask as PettingZooTask
from .tasks.episodes.dataset import Dataset as Dataset
from .tasks.evaluator import Evaluator as Evaluator
from .tasks.images.store import ImageDataset as ImageDataset, Images as Images
from .tasks.prompted.dataset import PromptDataset as PromptDataset
from .tasks.prompted.reward import Reward as Reward, Scores as Scores
from .testing import check_policy as check_policy
from .train.loop import Hook as Hook, Training as Training
