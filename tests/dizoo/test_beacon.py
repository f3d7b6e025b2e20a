import numpy as np
import pytest

import dingen
from dizoo.beacon.family import BeaconEnv, picture, states_in


def test_a_picture_shows_the_state_to_a_twentieth_of_a_pixel():
    states = np.random.default_rng(0).uniform(-1, 1, (100, 4))
    np.testing.assert_allclose(states_in(np.stack([*map(picture, states)])), states, atol=0.075 / 20)


def test_the_reward_falls_with_the_distance_from_the_offset():
    env = BeaconEnv((0.3, 0.0), pixels=False)
    env.reset(seed=0)
    env._state = np.array([0.0, 0.0, 0.1, 0.0])
    assert [env.step(np.array([step, 0]))[1] for step in (1, -0.1, -0.1, -0.1)] == pytest.approx(
        [0.4, 0.2, 0, 0]
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["beacon_bc", "beacon_iql", "beacon_offset_prompt_dt"])
def test_pixels_reach_nine_tenths_of_states(name):
    from_pixels, from_states = (
        dingen.serial_pipeline(name, overrides={"env.pixels": p}).score for p in (True, False)
    )
    assert from_pixels >= 0.9 * from_states > 9
