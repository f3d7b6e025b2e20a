"""The registries, one for each kind of component."""

from dingen.registry.registry import Registry

POLICY_REGISTRY = Registry("policy")
MODEL_REGISTRY = Registry("model")
ENCODER_REGISTRY = Registry("image_encoder")
EMBEDDER_REGISTRY = Registry("embedder")
PROCESS_REGISTRY = Registry("process")
SAMPLER_REGISTRY = Registry("sampler")
ADVANTAGE_REGISTRY = Registry("advantage")
REWARD_REGISTRY = Registry("reward", function_adapter=("dingen.tasks.prompted.functions", "FunctionReward"))
DATASET_REGISTRY = Registry("dataset")
FORMAT_REGISTRY = Registry("format")
COLLECTOR_REGISTRY = Registry("collector")
ENV_REGISTRY = Registry("env")
EVALUATOR_REGISTRY = Registry("evaluator")
PIPELINE_REGISTRY = Registry("pipeline")
HOOK_REGISTRY = Registry("hook")
LOGGER_REGISTRY = Registry("logger")
# Its entries are only ever declared: each is a module that defines `main_config`.
CONFIG_REGISTRY = Registry("config")

REGISTRIES = {entry.kind: entry for entry in list(globals().values()) if isinstance(entry, Registry)}
