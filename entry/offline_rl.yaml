# The table of docs/offline-rl.md: dingen -m benchmark -c entry/offline_rl.yaml
configs: [hopper_bc, hopper_td3bc, hopper_iql, hopper_rebrac, hopper_fql, hopper_dt, hopper_diffuser]
datasets: [medium]
seeds: [0, 1, 2]
