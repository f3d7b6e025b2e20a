"""The configs of the three MuJoCo runners, which differ only in their env."""

from collections.abc import Mapping
from typing import Any

from dizoo.control.fine_tuning import diffusion_bc, dppo, gaussian_ppo, paper_diffusion_bc, paper_dppo
from dizoo.control.recipes import TITLES, runner
from dizoo.plugin import RUNNERS
from dizoo.recipes import changed

_DATA = "the zoo's medium data, or a file or a D4RL id in dataset.path."

configs: dict[str, tuple[str, Mapping[str, Any]]] = {}

for env in RUNNERS:
    rows = {
        policy: (f"{title} on {env}: {_DATA}", runner(policy, env)) for policy, title in TITLES.items()
    } | {
        "diffusion_bc": (f"A diffusion policy on {env}: {_DATA}", diffusion_bc()),
        "diffusion_bc_paper": (
            f"The DPPO paper's pre-training on D4RL's {env}-medium-v2.",
            paper_diffusion_bc(f"{env}-medium-v2"),
        ),
        "dppo": (
            f"DPPO on {env}. It first pre-trains {env}_diffusion_bc, on dataset.path if that is set.",
            dppo(f"{env}_diffusion_bc"),
        ),
        "dppo_paper": (
            f"DPPO on {env} with the paper's settings: 72 million steps, for a GPU and many cores.",
            paper_dppo(f"{env}_diffusion_bc_paper"),
        ),
        "ppo": (
            f"Gaussian PPO on {env}, DPPO's baseline. It first pre-trains {env}_bc.",
            gaussian_ppo(f"{env}_bc"),
        ),
    }
    for ending, (summary, settings) in rows.items():
        types = dict(env=dict(type=f"gym_{env}"), policy=dict(type=ending.removesuffix("_paper")))
        configs[f"{env}_{ending}"] = summary, changed(settings, **types)
