"""Single tasks for offline RL: gymnasium's pendulum and its MuJoCo runners."""
