"""The ant, the hopper and the walker, beside gymnasium's own."""

import math

import gymnasium
import numpy as np
import pytest

from tests.dizoo.zoo import family


def test_the_ant_is_paid_for_its_speed_in_the_goals_direction():
    tasks = family("ant_dir")
    assert tasks.tasks[6] == pytest.approx((math.cos(0.245), math.sin(0.245)))
    env, plain = tasks.make_env((0.6, -0.8)), gymnasium.make("Ant-v5")
    env.reset(seed=2)
    _, before = plain.reset(seed=2)
    action = np.array([1, -1, 0.5, 0, 0, 0.5, 0, 0], dtype=np.float32)
    for _ in range(8):
        observation, reward, *_, info = env.step(action)
        expected, *_, before = plain.step(action)
        assert observation == pytest.approx(expected[:27], abs=1e-5)
        assert reward == pytest.approx(
            0.6 * before["x_velocity"] - 0.8 * before["y_velocity"] + 1 - 0.5 * 2.5
        )
        assert tasks.reward(info, np.array([[0.6, -0.8]])) == pytest.approx([reward])


def test_an_ant_that_leaves_its_height_has_terminated():
    env = family("ant_dir").make_env((1.0, 0.0))
    env.reset(seed=0)
    env.unwrapped.data.qpos[2] = 1.5
    assert env.step(np.zeros(8))[2:4] == (True, False)


ROBOTS = [("hopper_param", "Hopper-v5"), ("walker_param", "Walker2d-v5")]


@pytest.mark.parametrize(("name", "plain_name"), ROBOTS)
def test_with_no_scaling_the_robot_is_gymnasiums_and_is_paid_to_the_last_step(name, plain_name):
    tasks = family(name)
    env, plain = tasks.make_env(np.zeros(tasks.spec.task_size)), gymnasium.make(plain_name)
    env.reset(seed=2)
    position = plain.reset(seed=2)[1]["x_position"]
    action, fallen = np.full(tasks.spec.action_size, -0.5, dtype=np.float32), False
    while not fallen:
        observation, reward, terminated, *_ = env.step(action)
        expected, _, fallen, _, info = plain.step(action)
        speed, position = (info["x_position"] - position) / 0.008, info["x_position"]
        assert observation == pytest.approx(expected, abs=1e-4)
        assert reward == pytest.approx(speed + 1 - 0.001 * 0.25 * len(action), abs=1e-5)
        assert terminated == fallen


def test_each_exponent_scales_its_own_part_of_the_hopper():
    masses, inertias, damping, friction = [1, 0, 0, -1], [0, 2, 0, 0], [0, 0, 2], [0, 0, 0, 0, -1]
    model = family("hopper_param").make_env(masses + inertias + damping + friction).unwrapped.model
    plain = gymnasium.make("Hopper-v5").unwrapped.model
    assert model.body_mass == pytest.approx(plain.body_mass * [1, 1.5, 1, 1, 2 / 3])
    assert model.body_inertia == pytest.approx(plain.body_inertia * np.c_[[1, 1, 2.25, 1, 1]])
    assert model.dof_damping == pytest.approx([0, 0, 0, 1, 1, 1.69])
    assert model.geom_friction == pytest.approx(plain.geom_friction * np.c_[[1, 1, 1, 1, 2 / 3]])
    assert model.body_subtreemass[0] == pytest.approx(model.body_mass.sum())


def test_the_drawn_tasks_are_fixed():
    assert family("hopper_param").tasks[0][:2] == pytest.approx((0.29288102, 1.2911362))
    assert family("point_robot").tasks[0] == pytest.approx((0.09762701, 0.43037873))
