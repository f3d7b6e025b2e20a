# The estimators' table in docs/language-models.md, which also gives the command.
configs: [addition_grpo]
overrides:
  - {policy.advantage.type: grpo}
  - {policy.advantage.type: mapo}
  - {policy.advantage.type: dr_grpo}
  - {policy.advantage.type: leave_one_out}
seeds: [0, 1, 2]
