"""A reward for something that the digits' labels do not teach."""

from dingen import REWARD_REGISTRY, Responses, Reward

# The mean brightness that earns 0, and that which earns 1. That of a real digit is about 0.3.
_FAINT, _BOLD = 0.25, 0.5


@REWARD_REGISTRY.register("bold_strokes")
class BoldStrokes(Reward):
    """From 0 to 1 as an image's ink grows from a quarter to a half of its area."""

    medium = "images"

    def __call__(self, batch: Responses) -> list[float]:
        """Measure the ink."""
        return ((batch.images.flatten(1).mean(1) - _FAINT) / (_BOLD - _FAINT)).clamp(0, 1).tolist()
