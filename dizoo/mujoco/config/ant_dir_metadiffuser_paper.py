"""MetaDiffuser on ant-dir with the paper's U-Net, horizon and schedule."""

from easydict import EasyDict

from dizoo.recipes import paper_metadiffuser

main_config = paper_metadiffuser(horizon=32, context_length=10)
create_config = EasyDict(env=dict(type="ant_dir"), policy=dict(type="metadiffuser"))
