# The table of docs/offline-rl.md: dingen -m benchmark -c entry/offline_rl.yaml
configs:
  [
    hopper_bc, hopper_td3bc, hopper_iql, hopper_rebrac,
    hopper_fql, hopper_dt, hopper_diffuser,
    halfcheetah_bc, halfcheetah_td3bc, halfcheetah_iql, halfcheetah_rebrac,
    halfcheetah_fql, halfcheetah_dt, halfcheetah_diffuser,
    walker2d_bc, walker2d_td3bc, walker2d_iql, walker2d_rebrac,
    walker2d_fql, walker2d_dt, walker2d_diffuser,
  ]
datasets: [medium]
overrides: {pipeline.eval_freq: 0}
seeds: [0, 1, 2]
