"""MetaDiffuser on point-robot with the paper's U-Net, horizon and schedule."""

from easydict import EasyDict

from dizoo.recipes import paper_metadiffuser

main_config = paper_metadiffuser(horizon=4, context_length=4, guidance_weight=1.2, dynamics_to_reward=0.5)
create_config = EasyDict(env=dict(type="point_robot"), policy=dict(type="metadiffuser"))
