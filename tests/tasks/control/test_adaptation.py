import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import dingen
from dingen.modes.launch import plan, run_job
from dingen.utils.seeds import derive_seed
from tests.support.adapting import SMALL, adapting_config
from tests.support.toy import toy_family


def scored_again(run, **overrides):
    return run_job(plan("eval", None, [], overrides, run.run_dir, False)[0])


def toy_logs():
    (job,) = plan("serial_pipeline", adapting_config("belief"), [], {}, None, False)
    return dingen.DATASET_REGISTRY.build(job.config.dataset, toy_family()).load()


@pytest.mark.parametrize("name", SMALL)
def test_its_numbers_are_those_of_a_plain_loop_over_one_env(name):
    """The wall ends episodes at different steps, so the batch's trials fall out of step."""
    run = dingen.serial_pipeline(adapting_config(name), overrides={"env.wall": 0.3}, train_iter=90)
    policy, family, returns, lengths = dingen.load_policy(run.run_dir), toy_family(wall=0.3), [], set()
    for task in family.test_tasks:
        for trial in range(3):
            seed, env = (
                derive_seed(derive_seed(0, "evaluation"), task, trial),
                family.make_env(family.tasks[task]),
            )
            policy.reset([], seed=seed)
            for episode in range(3):
                (observation, _), rewards, ended = env.reset(seed=derive_seed(seed, episode)), [], False
                while not ended and len(rewards) < family.episode_length:
                    action = policy.act(observation, rewards[-1] if rewards else None)
                    observation, reward, ended, *_ = env.step(action)
                    rewards.append(reward)
                policy.end_episode(observation, rewards[-1])
                returns.append(sum(rewards))
                lengths.add(len(rewards))
    assert len(lengths) > 1
    assert run.by_episode == pytest.approx(np.reshape(returns, (-1, 3)).mean(0), abs=2e-3)
    assert run.score == run.by_episode[-1]
    assert json.loads((run.run_dir / "result.json").read_text())["by_episode"] == run.by_episode


@pytest.mark.parametrize("name", SMALL)
def test_no_held_out_log_reaches_the_score(name, tmp_path):
    logs, held_out = list(toy_logs()), toy_family().test_tasks
    spoiled = [
        replace(e, observations=e.observations + 9, actions=-e.actions, rewards=e.rewards + 50)
        if e.task in held_out
        else e
        for e in logs
    ]
    results = []
    for number, episodes in enumerate([logs, spoiled, [e for e in logs if e.task not in held_out]]):
        dingen.save_dataset(dingen.EpisodeStore.from_episodes(episodes), tmp_path / str(number))
        config = adapting_config(name) | {"dataset": {"path": tmp_path / str(number)}}
        results.append(dingen.serial_pipeline(config))
    assert results[0].by_episode == results[1].by_episode == results[2].by_episode
    assert results[1].table[0]["logs"] == pytest.approx(results[0].table[0]["logs"] + 12 * 50)
    assert "logs" not in results[2].table[0]


def test_the_curve_has_an_interval_and_the_logs_beside_it():
    run, logs = dingen.serial_pipeline(adapting_config("belief")), toy_logs()
    curve, mean, best = json.loads((run.run_dir / "evaluation.json").read_text())["charts"][0]["series"]
    assert curve["y"] == pytest.approx(run.by_episode)
    # With two tasks, a resample's mean runs from the lower task's to the higher's.
    assert [end[-1] for end in curve["band"]] == pytest.approx(sorted(run.per_task.values()))
    returns = np.sort([logs.returns[logs.task_ids == task] for task in (2, 7)])
    assert (mean["y"][0], best["y"][0]) == pytest.approx((returns.mean(), returns[:, -4:].mean()))


def test_a_policy_that_cannot_adapt_says_so(caplog):
    run = dingen.serial_pipeline(adapting_config("prompt_dt", prompt_dropout=0))
    assert "cannot adapt" in caplog.text
    assert "cannot adapt" in (run.run_dir / "evaluation.json").read_text()
    caplog.clear()
    dingen.serial_pipeline(adapting_config("prompt_dt"))
    assert "cannot adapt" not in caplog.text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"evaluator.context": "own"}, "shows no demonstration"),
        ({"evaluator.shuffle_rewards": True, "env.test_tasks": [2]}, "two or more scored tasks"),
        ({"policy": None, "policy.type": "sac"}, "told its task"),
    ],
)
def test_what_cannot_be_a_trial_is_refused(overrides, message):
    with pytest.raises(dingen.UserError, match=message):
        dingen.serial_pipeline(adapting_config("belief"), overrides=overrides)


@pytest.mark.parametrize("name", SMALL)
def test_its_own_first_episode_still_serves_as_a_context(name):
    run = scored_again(
        dingen.serial_pipeline(adapting_config(name)),
        **{"evaluator.type": "meta", "evaluator.context": "own"},
    )
    assert "first episode" in run.table[0]
    assert run.by_episode == []


@pytest.mark.parametrize("name", SMALL)
def test_a_users_loop_keeps_the_task_until_it_is_reset(name):
    config = adapting_config(name, **({"random_steps": 0} if name == "csro" else {}))
    policy = dingen.load_policy(dingen.serial_pipeline(config, train_iter=30).run_dir)

    def first_action(last_reward):
        policy.reset([])
        fresh = policy.act([0.0, 0.0])
        if name == "ad":
            # Its tokens have no place for an episode's last reward.
            policy.act([0.5, 0.0], last_reward)
        policy.end_episode([0.5, 0.0], last_reward)
        return fresh.item(), policy.act([0.0, 0.0]).item()

    (fresh, after_gain), (fresh_again, after_loss) = first_action(0.0), first_action(-1.0)
    assert fresh == fresh_again
    assert after_gain != after_loss


def test_a_users_loop_is_told_of_its_mistakes(caplog):
    policy = dingen.load_policy(dingen.serial_pipeline(adapting_config("metadiffuser")).run_dir)
    policy.reset([])
    with pytest.raises(dingen.UserError, match="No episode is under way"):
        policy.end_episode([0.0, 0.0], 0.0)
    assert np.isfinite([policy.act([0.0, 0.0]) for _ in range(3)]).all()
    assert caplog.text.count("cannot infer its task without rewards") == 1
    with pytest.raises(dingen.UserError, match="was not given them all"):
        policy.end_episode([0.0, 0.0], 0.0)


class Recorder(dingen.ContextActor):
    def __init__(self, briefing):
        super().__init__(torch.device("cpu"), briefing)
        self.seen = [[] for _ in briefing.tasks]

    def observe(self, steps):
        keys = "observations", "actions", "rewards", "next_observations"
        for index, step in steps["mask"].nonzero().tolist():
            self.seen[index].append(tuple(steps[key][index, step].item() for key in keys))

    def decide(self, observations):
        return -observations

    def forget(self, which):
        self.seen = [[] if gone else own for own, gone in zip(self.seen, which, strict=True)]


def test_a_context_actor_sees_demonstrations_then_each_true_transition_once():
    shown = dingen.Episode([7.0, 8.0], [0.5, 0.25], [1.0, 2.0], task=3)
    actor = Recorder(dingen.Briefing([3, 3], [0, 1], dingen.EpisodeStore.from_episodes([shown])))
    actor(np.array([[1], [10]]), np.zeros(2))
    actor.overrule(torch.tensor([[-1.0], [0.75]]))
    actor.end_episode(torch.tensor([True, False]), torch.tensor([[2.0], [20.0]]), torch.tensor([3.0, 30.0]))
    actor(np.array([[4], [20]]), np.array([0, 30]))
    assert actor.seen == [[(7, 0.5, 1, 8), (1, -1, 3, 2)], [(7, 0.5, 1, 8), (10, 0.75, 30, 20)]]
    actor.reset(torch.tensor([False, True]))
    actor(np.array([[5], [50]]), np.array([6, 60]))
    assert actor.seen == [[(7, 0.5, 1, 8), (1, -1, 3, 2), (4, -4, 6, 5)], [(7, 0.5, 1, 8)]]
