"""JAX's side of offline_jax.py, which runs it in another environment. It answers each line that it is sent.

It is built as the fast JAX libraries are: the data lives on the device, and one jitted call draws the batches
of several updates and takes them all.
"""

import json
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import flax.linen as nn
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from offline_episodes import TORQUE, Turns, mean_return

_UPDATES_IN_A_CALL = 10
# Each network's TrainState, and each target's weights.
Agent: TypeAlias = dict[str, Any]
Batch: TypeAlias = dict[str, Any]


class MLP(nn.Module):
    """ReLU layers on its inputs, joined."""

    sizes: Sequence[int]

    @nn.compact
    def __call__(self, *inputs: Any) -> Any:
        """Map [B, ...] to [B, sizes[-1]]."""
        hidden = jnp.concatenate(inputs, -1)
        for size in self.sizes[:-1]:
            hidden = nn.relu(nn.Dense(size)(hidden))
        return nn.Dense(self.sizes[-1])(hidden)


class Critics(nn.Module):
    """Two critics."""

    sizes: Sequence[int]

    @nn.compact
    def __call__(self, states: Any, actions: Any) -> tuple[Any, Any]:
        """Return both values [B]."""
        return MLP(self.sizes)(states, actions)[:, 0], MLP(self.sizes)(states, actions)[:, 0]


class Actor(nn.Module):
    """A Gaussian around a tanh mean. TD3+BC uses the mean alone."""

    sizes: Sequence[int]

    @nn.compact
    def __call__(self, states: Any) -> tuple[Any, Any]:
        """Return the mean [B, A] and the log standard deviation [A]."""
        log_std = self.param("log_std", nn.initializers.zeros, self.sizes[-1:])
        return jnp.tanh(MLP(self.sizes)(states)), jnp.clip(log_std, -5.0, 2.0)


def descend(network: TrainState, loss: Callable[[Callable[..., Any]], Any]) -> TrainState:
    """Take a step on a loss, which is given the network as a function."""
    gradient = jax.grad(lambda weights: loss(lambda *inputs: network.apply_fn(weights, *inputs)))
    return network.apply_gradients(grads=gradient(network.params))


def fit_critics(agent: Agent, batch: Batch, next_values: Any, policy: dict[str, Any]) -> TrainState:
    """Move both critics toward the TD target."""
    targets = policy["reward_scale"] * batch["rewards"] + policy["discount"] * batch["goes_on"] * next_values
    return descend(
        agent["critics"],
        lambda both: sum(jnp.square(q - targets).mean() for q in both(batch["states"], batch["actions"])),
    )


def iql(agent: Agent, batch: Batch, _key: Any, _number: int, policy: dict[str, Any]) -> Agent:
    """Update V, the actor, the critics and their targets. As in ours, all see V from before its step."""
    states, actions, expectile = batch["states"], batch["actions"], policy["expectile"]
    q = jnp.minimum(*agent["critics"].apply_fn(agent["target_critics"], states, actions))

    def value_loss(network: Callable[..., Any]) -> Any:
        gaps = q - network(states)[:, 0]
        return (jnp.where(gaps > 0, expectile, 1 - expectile) * gaps**2).mean()

    value = agent["value"]
    advantages = q - value.apply_fn(value.params, states)[:, 0]
    weights = jnp.minimum(jnp.exp(policy["inverse_temperature"] * advantages), 100.0)

    def actor_loss(network: Callable[..., Any]) -> Any:
        mean, log_std = network(states)
        return (weights * (0.5 * jnp.square((actions - mean) / jnp.exp(log_std)) + log_std).sum(-1)).mean()

    critics = fit_critics(agent, batch, value.apply_fn(value.params, batch["next_states"])[:, 0], policy)
    targets = optax.incremental_update(critics.params, agent["target_critics"], policy["target_rate"])
    value, actor = descend(value, value_loss), descend(agent["actor"], actor_loss)
    return agent | {"value": value, "actor": actor, "critics": critics, "target_critics": targets}


def td3bc(agent: Agent, batch: Batch, key: Any, number: int, policy: dict[str, Any]) -> Agent:
    """Update the critics, and every second time the actor and the targets."""
    noise = jnp.clip(0.2 * jax.random.normal(key, batch["actions"].shape), -0.5, 0.5)
    next_actions = jnp.clip(
        agent["actor"].apply_fn(agent["target_actor"], batch["next_states"])[0] + noise, -1, 1
    )
    next_values = agent["critics"].apply_fn(agent["target_critics"], batch["next_states"], next_actions)
    critics = fit_critics(agent, batch, jnp.minimum(*next_values), policy)
    agent = agent | {"critics": critics}
    if number % 2 == 0:
        return agent

    def actor_loss(network: Callable[..., Any]) -> Any:
        actions = network(batch["states"])[0]
        q = critics.apply_fn(critics.params, batch["states"], actions)[0]
        weight = policy["alpha"] / jax.lax.stop_gradient(jnp.abs(q).mean())
        return jnp.square(actions - batch["actions"]).mean() - weight * q.mean()

    agent["actor"] = descend(agent["actor"], actor_loss)
    return agent | {
        f"target_{name}": optax.incremental_update(
            agent[name].params, agent[f"target_{name}"], policy["target_rate"]
        )
        for name in ("actor", "critics")
    }


def read(path: str) -> tuple[Batch, Callable[[Any], Any]]:
    """Return a D4RL file's transitions on the device, and what standardises an observation."""
    with h5py.File(path) as file:
        arrays = {key: np.asarray(file[key], np.float32) for key in ("observations", "next_observations")}
        mean, std = arrays["observations"].mean(0), arrays["observations"].std(0)
        data = {
            "states": (arrays["observations"] - mean) / std,
            "next_states": (arrays["next_observations"] - mean) / std,
            "actions": np.clip(file["actions"][:] / TORQUE, -1, 1),
            "rewards": file["rewards"][:],
            "goes_on": 1 - file["terminals"][:].astype(np.float32),
        }
    return jax.device_put(data), lambda observation: (observation - mean) / std


def new_agent(data: Batch, policy: dict[str, Any], key: Any) -> Agent:
    """Draw the weights."""
    hidden, states, actions = policy["model"]["hidden_sizes"], data["states"][:1], data["actions"][:1]
    networks = {
        "actor": (Actor((*hidden, actions.shape[1])), states),
        "critics": (Critics((*hidden, 1)), states, actions),
        "value": (MLP((*hidden, 1)), states),
    }
    adam, agent = optax.adam(policy["learn"]["learning_rate"]), {}
    for number, (name, (network, *inputs)) in enumerate(networks.items()):
        weights = network.init(jax.random.fold_in(key, number), *inputs)
        agent[name] = TrainState.create(apply_fn=network.apply, params=weights, tx=adam)
    return agent | {
        f"target_{name}": jax.tree.map(jnp.copy, agent[name].params) for name in ("actor", "critics")
    }


def main(job: dict[str, Any]) -> None:
    """Compile, train in turns, and score the result."""
    (data, standardised), policy = read(job["file"]), job["policy"]
    update, (start, key) = (
        {"iql": iql, "td3bc": td3bc}[job["name"]],
        jax.random.split(jax.random.key(job["seed"])),
    )

    def several(agent: Agent, data: Batch, key: Any) -> tuple[Agent, Any]:
        for number in range(_UPDATES_IN_A_CALL):
            key, of_rows, of_noise = jax.random.split(key, 3)
            rows = jax.random.randint(of_rows, (policy["learn"]["batch_size"],), 0, len(data["rewards"]))
            agent = update(agent, {name: data[name][rows] for name in data}, of_noise, number, policy)
        return agent, key

    agent, started = new_agent(data, policy, start), time.perf_counter()
    compiled = jax.jit(several, donate_argnums=0).lower(agent, data, key).compile()
    turns = Turns(block := job["updates"] // job["blocks"], time.perf_counter() - started)
    for done in range(_UPDATES_IN_A_CALL, job["updates"] + 1, _UPDATES_IN_A_CALL):
        agent, key = compiled(agent, data, key)
        if done % block == 0:
            turns(jax.block_until_ready(agent), 0, done)
    act = jax.jit(lambda seen: agent["actor"].apply_fn(agent["actor"].params, seen[None])[0][0] * TORQUE)
    score = mean_return(lambda: None, lambda seen, _: np.asarray(act(standardised(seen))), job["episodes"])
    print("answer", score, flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
