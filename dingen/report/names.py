"""The names that papers give to methods."""

import re
from collections.abc import Mapping
from typing import Any

from dingen.registry import CONFIG_REGISTRY, POLICY_REGISTRY
from dingen.registry.summaries import summary

# Any other policy is named by its docstring, as in "MetaDiffuser: plans by diffusion".
_POLICIES = {
    "bc": "BC",
    "diffusion_bc": "Diffusion BC",
    "dppo": "DPPO",
    "dt": "DT",
    "flow_grpo": "Flow-GRPO",
    "grpo": "GRPO",
    "image_generator": "Image generator",
    "iql": "IQL",
    "rebrac": "ReBRAC",
    "fql": "FQL",
    "ppo": "PPO",
    "sable": "Sable",
    "sac": "SAC",
    "ad": "AD",
}
# By policy: the endings of config names that stand for a method of its own.
_VARIANTS = {
    "grpo": {"mapo": "MAPO"},
    "prompt_dt": {
        "mt_bc_finetune": "Fine-tuned BC",
        "mt_bc": "MT-BC",
        "mt_dt": "MT-DT",
        "prompt_bc": "Prompt-BC",
    },
}
_UNNAMED = "experiment"
_NAME_IN_DOCSTRING = re.compile(r"((?:[^\s:,.]+ ){0,2}[^\s:,]+): ")
_LONGEST_ACRONYM = 2


def policy_name(kind: str) -> str:
    """Return a policy's plain name. Its code is not run, and need not be installed."""
    if kind in _POLICIES:
        return _POLICIES[kind]
    if named := _NAME_IN_DOCSTRING.match(summary(POLICY_REGISTRY, kind)):
        return named[1]
    words = " ".join(
        _POLICIES.get(word, word.upper() if len(word) <= _LONGEST_ACRONYM else word)
        for word in kind.split("_")
    )
    return words[:1].upper() + words[1:]


def plain_name(name: str, config: Mapping[str, Any]) -> str:
    """Return what a paper would call the method of this config. A name of the user's own is kept."""
    kind = str(config["policy"]["type"])
    if name in (_UNNAMED, config["env"]["type"]):
        return policy_name(kind)
    # The zoo puts its task before the method, in words that need not be the env's.
    start = r"(?:\w+?_)??" if config["exp_name"] in CONFIG_REGISTRY.names() else ""
    for ending, title in {**_VARIANTS.get(kind, {}), kind: ""}.items():
        if found := re.fullmatch(rf"{start}{re.escape(ending)}(?:_(.+))?", name):
            return (title or policy_name(kind)) + (f" ({found[1].replace('_', ' ')})" if found[1] else "")
    return name
