"""d3rlpy's side of offline.py, which runs it in another environment. It answers each line that it is sent."""

import json
import sys
from typing import Any

import d3rlpy
import h5py
import numpy as np
import torch
from offline_episodes import TORQUE, Turns, mean_return


def configure(name: str, policy: dict[str, Any]) -> Any:
    """Return d3rlpy's config for dingen's settings."""
    learn, model, scalers = policy["learn"], policy["model"], d3rlpy.preprocessing
    rate = learn["learning_rate"]
    shared = {
        "batch_size": learn["batch_size"],
        "observation_scaler": scalers.StandardObservationScaler(),
        "action_scaler": scalers.MinMaxActionScaler(np.array([-TORQUE]), np.array([TORQUE])),
    }
    if name == "dt":
        return d3rlpy.algos.DecisionTransformerConfig(
            **shared,
            learning_rate=rate,
            optim_factory=d3rlpy.optimizers.AdamFactory(clip_grad_norm=learn["max_grad_norm"]),
            encoder_factory=d3rlpy.models.VectorEncoderFactory(
                [model["width"]], exclude_last_activation=True
            ),
            reward_scaler=scalers.MultiplyRewardScaler(1 / policy["return_scale"]),
            context_size=policy["context_length"],
            num_layers=model["layers"],
            activation_type=model["activation"],
            max_timestep=200,
            **dict.fromkeys(("attn_dropout", "resid_dropout", "embed_dropout"), model["dropout"]),
        )
    encoder = d3rlpy.models.VectorEncoderFactory(model["hidden_sizes"])
    if name == "bc":
        return d3rlpy.algos.BCConfig(**shared, learning_rate=rate, encoder_factory=encoder)
    shared |= {
        "gamma": policy["discount"],
        "tau": policy["target_rate"],
        "reward_scaler": scalers.MultiplyRewardScaler(policy["reward_scale"]),
        "actor_learning_rate": rate,
        "critic_learning_rate": rate,
        "actor_encoder_factory": encoder,
        "critic_encoder_factory": encoder,
    }
    if name == "td3bc":
        return d3rlpy.algos.TD3PlusBCConfig(**shared, alpha=policy["alpha"])
    weights = {"expectile": policy["expectile"], "weight_temp": policy["inverse_temperature"]}
    return d3rlpy.algos.IQLConfig(**shared, **weights, value_encoder_factory=encoder)


def main(job: dict[str, Any]) -> None:
    """Train with `fit`, as a user of d3rlpy would, and score the result."""
    torch.set_num_threads(job["threads"])
    d3rlpy.seed(job["seed"])
    with h5py.File(job["file"]) as file:
        arrays = [file[key][:] for key in ("observations", "actions", "rewards", "terminals", "timeouts")]
    dataset = d3rlpy.dataset.MDPDataset(*arrays)
    algorithm = configure(job["name"], job["policy"]).create(job["device"])
    turns = Turns(job["updates"] // job["blocks"])
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    algorithm.fit(dataset, job["updates"], job["updates"], callback=turns, **quiet)
    if job["name"] == "dt":
        actor = algorithm.as_stateful_wrapper(job["policy"]["target_return"])
        score = mean_return(actor.reset, actor.predict, job["episodes"])
    else:
        score = mean_return(lambda: None, lambda seen, _: algorithm.predict(seen[None])[0], job["episodes"])
    print("answer", score, flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
