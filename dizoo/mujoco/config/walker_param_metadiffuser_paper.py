"""MetaDiffuser on walker-param with the paper's U-Net, horizon and schedule."""

from easydict import EasyDict

from dizoo.recipes import paper_metadiffuser

main_config = paper_metadiffuser(
    horizon=32, context_length=20, condition_dropout=0.2, guidance_weight=1.8, dynamics_to_reward=2
)
create_config = EasyDict(env=dict(type="walker_param"), policy=dict(type="metadiffuser"))
