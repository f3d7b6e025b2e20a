"""A small convolutional stack, for the networks that judge images."""

from torch import nn

_WIDTHS = (32, 64, 128, 128, 128, 128)
_LARGEST_LAST_SIDE = 4


def convolutions(shape: tuple[int, ...]) -> tuple[nn.Sequential, int]:
    """Return layers that halve images [C, H, W] down to a few places, and their number of channels."""
    side, channels = max(shape[1:]), _WIDTHS[0] // 2
    layers: list[nn.Module] = [nn.Conv2d(shape[0], channels, 3, padding=1), nn.LeakyReLU(0.2)]
    for width in _WIDTHS:
        halve = nn.Conv2d(channels, width, 3, stride=2, padding=1)
        layers += [halve, nn.GroupNorm(8, width), nn.LeakyReLU(0.2)]
        side, channels = -(-side // 2), width
        if side <= _LARGEST_LAST_SIDE:
            break
    return nn.Sequential(*layers), channels
