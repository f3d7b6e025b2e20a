"""The `history_transformer` model: a causal transformer with one token for each step of several episodes."""

from pydantic import Field
from torch import Tensor, nn

from dingen.models.base import Model
from dingen.models.mlp import mlp
from dingen.models.transformer import TransformerConfig
from dingen.registry import MODEL_REGISTRY


@MODEL_REGISTRY.register("history_transformer")
class HistoryTransformer(Model):
    """Algorithm Distillation's network: GPT-2 blocks over steps that know their episode and their time."""

    class Config(TransformerConfig):
        """Settings of `history_transformer`."""

        heads: int = Field(2, ge=1)
        """Attention heads in each block. They must divide the width."""
        mlp_ratio: int = Field(2, ge=1)
        """How many times wider than a token each block's MLP is."""

    def __init__(self, config: Config, step_size: int, episodes: int) -> None:
        super().__init__()
        self.width = config.width
        self.step_embedding = mlp(config.activation, [config.width], step_size, config.width)
        self.episode_embedding = nn.Embedding(episodes, config.width)
        nn.init.normal_(self.episode_embedding.weight, std=0.1)
        self.blocks = config.blocks()
        self.output_norm = nn.LayerNorm(config.width)

    def forward(
        self, steps: Tensor, episodes: Tensor, bias: Tensor, past: list[Tensor] | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the outputs [B, T, D] of `steps` [B, T, F], and each block's keys and values [B, T, 2D].

        `episodes` [B, T] is each one's place in the window. `past` and `bias` are as for a `Block`.
        """
        tokens, keys_values = self.step_embedding(steps) + self.episode_embedding(episodes), []
        for index, block in enumerate(self.blocks):
            tokens, cached = block(tokens, bias, past[index] if past else None)
            keys_values.append(cached)
        return self.output_norm(tokens), keys_values
