"""An example plugin. This module only says where each name lives, so `dingen -q` stays quick."""

import dingen

dingen.ENV_REGISTRY.declare("slider", "dingen_slider.env")
dingen.DATASET_REGISTRY.declare("slider_scripted", "dingen_slider.dataset")
dingen.MODEL_REGISTRY.declare("gated_mlp", "dingen_slider.model")
dingen.POLICY_REGISTRY.declare("goal_bc", "dingen_slider.policy")
dingen.EVALUATOR_REGISTRY.declare("slider_success", "dingen_slider.evaluator")
dingen.HOOK_REGISTRY.declare("stop_at_loss", "dingen_slider.hook")
dingen.CONFIG_REGISTRY.declare("slider_goal_bc", "dingen_slider.config")
