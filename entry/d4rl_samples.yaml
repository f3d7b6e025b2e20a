# The table of samples in docs/d4rl.md. Run it in the folder that holds the three files.
configs: {bc: hopper_bc, td3bc: hopper_td3bc, iql: hopper_iql, rebrac: hopper_rebrac, fql: hopper_fql}
datasets:
  hopper-medium:
    dataset.path: hopper-medium-v2-ratio-100.npy
    env.reference_scores: [-20.272305, 3234.3]
  hopper-medium-replay:
    dataset.path: hopper-medium-replay-v2-ratio-40.npy
    env.reference_scores: [-20.272305, 3234.3]
  halfcheetah-medium:
    dataset.path: halfcheetah-medium-v2-ratio-100.npy
    env.type: gym_halfcheetah
    env.reference_scores: [-280.178953, 12135.0]
overrides:
  env.old_capsule_inertia: true
  pipeline.train_iter: 5000
  pipeline.eval_freq: 0
  pipeline.compile: true
seeds: [0, 1, 2]
