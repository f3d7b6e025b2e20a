"""Parts of different algorithms, joined by config alone. MAPO on image flows is in test_flow_grpo.py,
and DPPO on Sebulba in test_sebulba.py.
"""

import dingen
from tests.support.single import reach_config
from tests.support.toy import toy_config


def test_metadiffuser_solves_unseen_tasks_with_a_flow_of_two_euler_steps():
    diffusion = {"process": {"type": "flow", "prediction": "sample"}, "sampling_steps": 2}
    policy = {
        "type": "metadiffuser",
        "model": {"width": 64},
        "diffusion": diffusion,
        "learn": {"learning_rate": 3e-3},
    }
    result = dingen.serial_pipeline(
        toy_config() | {"policy": policy}, train_iter=600, overrides={"pipeline.save_freq": 0}
    )
    assert result.score > -2 > -4 > result.initial_score


def test_dppo_improves_a_flow_policy_through_euler_maruyama():
    flow = {"process": {"type": "flow"}, "sampling_steps": 5}
    settings = {"chunk_length": 2, "model": {"width": 32, "layers": 1}, "diffusion": flow}
    start = dingen.serial_pipeline(reach_config("medium", "diffusion_bc", settings), train_iter=400)
    settings |= {"init_from": start.run_dir, "clip": 0.2, "advantage": {"discount": 0.7}}
    config = reach_config("medium", "dppo", settings | {"learn": {"batch_size": 160, "learning_rate": 3e-3}})
    result = dingen.serial_pipeline(
        config | {"collector": {"env_num": 32, "rollout_length": 10}}, train_iter=20
    )
    assert dingen.load_policy(result.run_dir).exploration.sampler.config.type == "euler_maruyama"
    assert result.initial_score < -5 < -2 < result.score
