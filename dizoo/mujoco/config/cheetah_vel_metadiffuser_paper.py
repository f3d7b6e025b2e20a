"""MetaDiffuser on cheetah-vel with the paper's U-Net, horizon and schedule."""

from easydict import EasyDict

from dizoo.recipes import paper_metadiffuser

main_config = paper_metadiffuser(horizon=16, context_length=10)
create_config = EasyDict(env=dict(type="cheetah_vel"), policy=dict(type="metadiffuser"))
