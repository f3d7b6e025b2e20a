"""MetaDiffuser on hopper-param with the paper's U-Net, horizon and schedule."""

from easydict import EasyDict

from dizoo.recipes import paper_metadiffuser

main_config = paper_metadiffuser(horizon=32, context_length=20)
create_config = EasyDict(env=dict(type="hopper_param"), policy=dict(type="metadiffuser"))
