"""The masses and inertias that the MuJoCo of D4RL's time gave to capsules."""

from typing import Any

import gymnasium
import mujoco
import numpy as np

from dingen.errors import UserError


def use_old_capsule_inertia(env: gymnasium.Env) -> None:
    """Weigh each capsule as a cylinder that is longer by one radius. Its shape stays as it is."""
    robot: Any = env.unwrapped
    if not (hasattr(robot, "fullpath") and isinstance(getattr(robot, "model", None), mujoco.MjModel)):
        raise UserError("env.old_capsule_inertia is for gymnasium's MuJoCo envs. Set it to false.")
    model, twin = robot.model, _with_cylinders(robot.fullpath)
    for name in ("body_mass", "body_inertia", "body_ipos", "body_iquat"):
        getattr(model, name)[:] = getattr(twin, name)
    # These shortcuts assume the inertial frames that the model was compiled with.
    model.body_sameframe[:] = model.geom_sameframe[:] = model.site_sameframe[:] = 0
    mujoco.mj_setConst(model, robot.data)


def _with_cylinders(xml_file: str) -> mujoco.MjModel:
    spec = mujoco.MjSpec.from_file(xml_file)
    compiled = spec.compile()
    for index, geom in enumerate(spec.geoms):
        if geom.type == mujoco.mjtGeom.mjGEOM_CAPSULE:
            radius, half_length, _ = compiled.geom_size[index]
            geom.type, geom.size = mujoco.mjtGeom.mjGEOM_CYLINDER, [radius, half_length + radius / 2, 0]
            if not np.isnan(geom.fromto[0]):
                # Its ends set its length, so they move apart.
                start, end = geom.fromto.reshape(2, 3).copy()
                reach = (end - start) * radius / (4 * half_length)
                geom.fromto = np.concatenate([start - reach, end + reach])
    return spec.compile()
