"""The baseline of the Prompt-DT benchmark, built the way the paper's code is.

transformers' DecisionTransformerModel reads the prompt and the history as one sequence, batches
are assembled sample by sample in Python, and evaluation steps one environment at a time and
recomputes the whole window for each action.
"""

import random
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor
from transformers import DecisionTransformerConfig, DecisionTransformerModel

import dingen

Window = dict[str, np.ndarray]


class Baseline:
    """A Prompt-DT of the size that `settings`, a resolved `policy` section, describes."""

    def __init__(
        self, settings: Any, spec: dingen.Spec, data: dingen.TrainingData, device: torch.device
    ) -> None:
        self.settings, self.spec, self.device = settings, spec, device
        model = settings.model
        self.model = DecisionTransformerModel(
            DecisionTransformerConfig(
                state_dim=spec.observation_size,
                act_dim=spec.action_size,
                max_ep_len=spec.episode_length,
                hidden_size=model.width,
                n_layer=model.layers,
                n_head=model.heads,
                n_inner=model.mlp_ratio * model.width,
                activation_function=model.activation,
                resid_pdrop=model.dropout,
                embd_pdrop=model.dropout,
                attn_pdrop=model.dropout,
                use_cache=False,
                bos_token_id=None,
                eos_token_id=None,
            )
        )
        self.model.to(device)
        learn = settings.learn
        self.optimiser = torch.optim.AdamW(
            self.model.parameters(), learn.learning_rate, weight_decay=learn.weight_decay
        )
        self.episodes = {task: list(data.episodes.training_episodes([task])) for task in data.episodes.tasks}
        self.prompts = {task: list(data.demonstrations.demonstrations(task)) for task in self.episodes}
        self.mean, self.std = data.episodes.observations.mean(0), data.episodes.observations.std(0) + 1e-6

    def batch(self) -> dict[str, Tensor]:
        """Cut, pad and scale each window and each prompt on its own."""
        samples = []
        for task, episodes in self.episodes.items():
            for _ in range(self.settings.learn.batch_size // len(self.episodes)):
                episode = random.choice(episodes)
                history = self._window(
                    episode, random.randrange(len(episode.rewards)), self.settings.context_length
                )
                samples.append((self._prompt(self.prompts[task]), history))
        return _collate(samples, self.device)

    def update(self) -> None:
        """Assemble a batch and take one optimiser step."""
        self.model.train()
        batch, history = self.batch(), slice(self.settings.prompt_length, None)
        real = batch["attention_mask"][:, history] > 0
        errors = self.model(**batch).action_preds[:, history] - batch["actions"][:, history]
        self.optimiser.zero_grad()
        errors[real].square().mean().backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.settings.learn.max_grad_norm)
        self.optimiser.step()

    @torch.no_grad()
    def play(self, env: gymnasium.Env, demonstrations: Sequence[dingen.Episode], seed: int) -> int:
        """Play one episode, and return its number of decisions."""
        self.model.eval()
        prompt, length = self._prompt(demonstrations), self.settings.context_length
        observations, actions, returns = [env.reset(seed=seed)[0]], [], [self.settings.target_return]
        for step in range(self.spec.episode_length):
            actions.append(np.zeros(self.spec.action_size))
            recent = (np.array(column[-length:]) for column in (observations, actions, returns))
            window = self._padded(*recent, start=max(0, step + 1 - length), length=length)
            actions[-1] = (
                self.model(**_collate([(prompt, window)], self.device)).action_preds[0, -1].cpu().numpy()
            )
            observation, reward, *_ = env.step(actions[-1])
            observations.append(observation)
            returns.append(returns[-1] - reward)
        return len(actions)

    def _prompt(self, demonstrations: Sequence[dingen.Episode]) -> Window:
        episode, length = random.choice(demonstrations), self.settings.prompt_length
        return self._window(episode, random.randrange(len(episode.rewards) - length + 1), length)

    def _window(self, episode: dingen.Episode, start: int, length: int) -> Window:
        steps = slice(start, start + length)
        returns = np.cumsum(episode.rewards[start:][::-1])[::-1][:length]
        return self._padded(
            episode.observations[steps], episode.actions[steps], returns, start=start, length=length
        )

    def _padded(self, *columns: np.ndarray, start: int, length: int) -> Window:
        observations, actions, returns = columns
        window = {
            "states": (observations - self.mean) / self.std,
            "actions": actions,
            "returns_to_go": returns[:, None] / self.settings.return_scale,
            "timesteps": np.arange(start, start + len(actions)),
            "attention_mask": np.ones(len(actions)),
        }
        return {
            name: np.concatenate([np.zeros((length - len(rows), *rows.shape[1:])), rows])
            for name, rows in window.items()
        }


def _collate(samples: Sequence[tuple[Window, Window]], device: torch.device) -> dict[str, Tensor]:
    batch = {}
    for name in samples[0][0]:
        joined = np.concatenate(
            [np.stack([sample[part][name] for sample in samples]) for part in (0, 1)], axis=1
        )
        batch[name] = torch.from_numpy(joined).to(
            device, torch.int64 if name in ("timesteps", "attention_mask") else torch.float32
        )
    return batch
