"""The small SAC actors that the zoo ships in place of datasets."""

import hashlib
import json
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import safetensors
import safetensors.torch
import torch

from dingen import TaskFamily, UserError
from dingen.config.validate import validate_section
from dingen.envs.family import Behaviour, Quality
from dingen.models.scalers import ActionScaler
from dingen.policies.online.sac import SAC, TaskActorNetwork


def save_actor(policy: SAC, path: Path, notes: dict[str, Any]) -> None:
    """Write a trained SAC's actor alone, with the settings that rebuild it and `notes` on its training."""
    settings = policy.config.model_dump(mode="json", include={"type", "model", "ignore_columns"})
    metadata = {"policy": json.dumps(settings), "notes": json.dumps(notes)}
    path.write_bytes(safetensors.torch.save(policy.actor_network.state_dict(), metadata))


class ShippedActorFamily(TaskFamily):
    """A family whose expert and medium data is sampled from stored SAC actors."""

    is_self_contained = True
    actor_folder: ClassVar[Path]
    actor_name: ClassVar[str]

    @classmethod
    def actor_path(cls, quality: Quality) -> Path:
        """Return where the actor of this quality is kept."""
        return cls.actor_folder / f"{cls.actor_name}_{quality}.safetensors"

    def behaviour(self, quality: Quality) -> Behaviour:
        """Return the stored actor, sampling its actions."""
        if quality == "random":
            return super().behaviour(quality)
        path = self.actor_path(quality)
        if not path.is_file():
            raise UserError(f"The actor {path} is missing. Reinstall dingen.")
        with safetensors.safe_open(path, "pt") as file:
            settings = validate_section("policy", json.loads(file.metadata()["policy"]))
        assert isinstance(settings, SAC.Config)
        network, scaler = TaskActorNetwork(settings, self.spec), ActionScaler(self.spec)
        network.load_state_dict(safetensors.torch.load_file(path))

        @torch.no_grad()
        def act(observations: np.ndarray, parameters: np.ndarray, rng: np.random.Generator) -> np.ndarray:
            inputs = network.inputs(torch.from_numpy(observations), torch.from_numpy(parameters).float())
            noise = rng.standard_normal((len(observations), self.spec.action_size), dtype=np.float32)
            return scaler.restore(network(inputs, torch.from_numpy(noise))[0]).numpy()

        return act

    def data_version(self, quality: Quality) -> str:
        """Name the simulator's version and the actor's content."""
        actor = b"" if quality == "random" else self.actor_path(quality).read_bytes()
        return f"{version('mujoco')} {version('gymnasium')} {hashlib.sha256(actor).hexdigest()}"
