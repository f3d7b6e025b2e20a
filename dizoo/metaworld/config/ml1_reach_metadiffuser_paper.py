"""MetaDiffuser on ML1 reach with the paper's U-Net and schedule, and its settings for cheetah-vel."""

from easydict import EasyDict

from dizoo.recipes import paper_metadiffuser

main_config = paper_metadiffuser(horizon=16, context_length=10)
create_config = EasyDict(env=dict(type="ml1_reach"), policy=dict(type="metadiffuser"))
