import json
import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import dingen
from dingen.data.store import no_rewards
from dingen.envs.family import Viewing
from dingen.envs.rollout import Rollout
from dingen.modes.assembly import assemble
from dingen.modes.launch import plan
from dizoo.pusht.family import PushTEnv, features, starting_state
from tests.dizoo.zoo import family

QUICK = {"dataset.quality": "random", "dataset.episodes_per_task": 1, "evaluator.episodes_per_task": 2}


@pytest.fixture
def published(real_data):
    return real_data / "pusht" / "pusht_cchi_v7_replay.zarr"


def fitted(store):
    pusht = family("pusht")
    kind = dingen.DATASET_REGISTRY.get("meta_traj")
    return pusht.fitted_episodes(store, kind(kind.Config(type="meta_traj"), pusht), None)


def test_features_against_worked_values():
    # The block is turned a quarter, so the world's (3, 4) is its (4, -3).
    found = features(np.array([13, 24, 10, 20, np.pi / 2]), np.array([12, 26, 0, 0, 0]))
    np.testing.assert_allclose(found, [13, 24, 10, 20, 1, 0, 1, -2, 3, 4, 4, -3], atol=1e-6)


def test_a_logged_move_never_spans_two_episodes():
    def episode(*xs):
        states = [[x, 0, 0, 0, 0] for x in xs]
        return dingen.Episode(states[:-1], [[0, 0]] * 2, [0, 0], final_observation=states[-1])

    store = fitted(dingen.EpisodeStore.from_episodes([episode(1, 3, 6), episode(50, 54, 59)]))
    assert store.observations[:, 6].tolist() == [0, 2, 0, 4]
    assert store.final_observations[:, 6].tolist() == [3, 5]


def test_the_env_starts_and_moves_as_the_published_episodes_did(published):
    """Episode e was recorded with the seed e."""
    store, env = fitted(dingen.load_dataset(published)), PushTEnv()
    starts = [env.reset(seed=seed)[0] for seed in range(len(store))]
    np.testing.assert_allclose(starts, store.observations[store.offsets[:-1]], atol=0.01)
    for seed in range(3):
        episode = store[seed]
        seen = [env.reset(seed=seed)[0], *(env.step(action)[0] for action in episode.actions[:-1])]
        np.testing.assert_allclose(seen, episode.observations, atol=0.05)


def test_a_logged_state_is_drawn_as_the_env_shows_it(published):
    store, env = dingen.load_dataset(published), PushTEnv(pixels=True)
    store, pusht = store.select(np.arange(len(store)) == 0), family("pusht", pixels=True)
    pusht.view_images(Viewing())
    kind = dingen.DATASET_REGISTRY.get("meta_traj")
    logged = pusht.fitted_episodes(store, kind(kind.Config(type="meta_traj"), pusht), None).observations
    seen = [env.reset(seed=0)[0], *(env.step(action)[0] for action in store.actions[:-1])]
    differing = np.abs(np.array([*map(pusht.spec.flattened, seen)]) - logged) > 0.05
    assert differing.sum(1).mean() < 3


def test_every_step_costs_until_the_block_is_in_place():
    env = PushTEnv()
    env.reset(seed=0)
    block, far = env.unwrapped.block, np.array([30.0, 30.0])
    env.unwrapped.agent.position, block.angle = (30, 30), np.pi / 4
    # The T has a bar of 120 by 30 and a stem of 30 by 90. Moved 3 along its bar, it uncovers 3 * 120 of 6300.
    block.position = 256 + 3 / 2**0.5, 256 + 3 / 2**0.5
    _, reward, ended, _, info = env.step(far)
    score = (1 - 360 / 6300) / 0.95
    assert (ended, info["score"], reward) == pytest.approx((False, score, -0.2 - (1 - score) ** 0.5))
    block.position = 256, 256
    _, reward, ended, _, info = env.step(far)
    assert (ended, info["score"], reward) == (True, 1, 0)


def assembled(**overrides):
    (job,) = plan("serial_pipeline", "pusht_bc", [], QUICK | overrides, None, False)
    return assemble(job.config, to_train=False)


def test_an_episode_scores_its_best_step():
    episode = dingen.Episode(np.zeros((3, 12)), np.zeros((3, 2)), np.ones(3))
    played = [
        Rollout(episode, np.array([0.1, 0.6, 0.2]), False, 0),
        Rollout(episode, np.array([0, 0, 1]), True, 1),
    ]
    evaluation = assembled().evaluator.summarise({0: played}, None)
    assert (evaluation.score, evaluation.measures) == (pytest.approx(0.8), {"success": 0.5})


@pytest.mark.parametrize(("settings", "first"), [({}, 100_000), ({"evaluator.first_seed": 7}, 7)])
def test_every_run_is_scored_from_the_same_starts(settings, first, monkeypatch):
    monkeypatch.setattr(dingen.ENV_REGISTRY.get("pusht"), "episode_length", 2)
    assembly = assembled(**settings)
    for seed in (0, 1):
        played = assembly.evaluator.play(assembly.policy, [0], seed).rollouts[0]
        agents = [each.episode.observations[0, :2] for each in played]
        np.testing.assert_allclose(agents, [starting_state(first + number)[:2] for number in (0, 1)])


def test_the_demonstrations_own_starts_get_a_warning():
    played = {0: [Rollout(dingen.Episode([[0]], [[0]], [0]), np.zeros(1), False, 0)]}
    for first, count in ((205, 1), (206, 0)):
        evaluator = assembled(**{"evaluator.first_seed": first}).evaluator
        assert len(evaluator.summarise(played, None).warnings) == count


@pytest.mark.slow
def test_a_sweep_is_not_scored_on_the_tests_starts(cli):
    small = {"evaluator.episodes_per_task": 1, "pipeline.train_iter": 1}
    sweep = {"space": {"policy.error": ["squared"]}, "seeds": [10]}
    grid = {"configs": ["pusht_bc"], "overrides": QUICK | small, "seeds": [0], "sweep": sweep}
    Path("grid.json").write_text(json.dumps(grid))
    assert cli("-m", "benchmark", "-c", "grid.json").exit_code == 0
    trials, final = (
        json.loads(next(Path("runs").rglob(f"{n}.json")).read_text()) for n in ("sweep", "config")
    )
    assert [each["evaluator"]["first_seed"] for each in (trials["plan"], final)] == [200_000, 100_000]


@pytest.mark.parametrize("name", ["pusht_bc", "pusht_dppo"])
def test_with_no_path_it_says_where_the_data_is(name):
    with pytest.raises(dingen.UserError, match=r"https://.*pusht\.zip.*dataset\.path"):
        dingen.serial_pipeline(name)


def test_logs_without_the_block_are_refused():
    store = dingen.EpisodeStore.from_episodes([dingen.Episode([[1, 2]], [[0, 0]], [0])])
    with pytest.raises(dingen.UserError, match=r"shape \(2,\).*the block's x, y and angle"):
        fitted(replace(store, rewards=no_rewards(1)))


def test_the_protocol_scores_no_other_env():
    with pytest.raises(dingen.UserError, match="only the env 'pusht'"):
        dingen.serial_pipeline("pendulum_bc", overrides=QUICK | {"evaluator.type": "pusht"})


@pytest.mark.slow
def test_diffusion_covers_the_outline(published):
    runs = (
        dingen.serial_pipeline("pusht_diffusion_bc", s, overrides={"dataset.path": published})
        for s in range(3)
    )
    assert statistics.mean(run.score for run in runs) >= 0.9
