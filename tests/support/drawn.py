"""The toy family with a picture, and ways for that to go wrong."""

import os

import numpy as np

import dingen
from tests.support.toy import Toy, ToyEnv


class DrawnEnv(ToyEnv):
    """A black strip of 28 cells over -2.8 to 2.8, with the point's cell red."""

    def __init__(self, goal, fault):
        super().__init__(goal)
        self.fault = fault

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=None if self.fault == "unseeded" else seed)

    def render(self):
        if self.fault == "abort":
            os.abort()
        if self.fault == "nothing" or self.render_mode != "rgb_array":
            return None
        strip = np.zeros((2, 28, 3))
        strip[:, cell_of(self.x), 0] = 1.0
        return strip if self.fault != "raise" else 1 / 0


def cell_of(position):
    return int(np.clip(14 + 5 * position, 0, 27))


@dingen.ENV_REGISTRY.register("drawn")
class Drawn(Toy):
    """Ten goals on a line that can be seen. `make_env` takes no render mode."""

    class Config(Toy.Config):
        fault: str = ""
        """What goes wrong."""

    def make_env(self, parameters):
        return DrawnEnv(parameters, self.config.fault)
