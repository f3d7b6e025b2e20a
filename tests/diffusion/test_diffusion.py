import itertools

import pytest
import torch
from torch.testing import assert_close

from dingen import Diffusion, DiffusionConfig, Fixed, Guide, Request, UserError
from dingen.config.validate import validate_section

SAMPLERS = {"gaussian": ["ddpm", "ddim"], "flow": ["euler", "euler_maruyama"]}
PREDICTIONS = {"gaussian": ["noise", "sample", "velocity"], "flow": ["sample", "velocity"]}
KINDS = [(process, prediction) for process in PREDICTIONS for prediction in PREDICTIONS[process]]
COMBINATIONS = [(*kind, sampler) for kind in KINDS for sampler in SAMPLERS[kind[0]]]


def build(process="gaussian", prediction="sample", sampler=None, process_settings=None, **settings):
    sampler = {"type": sampler} if isinstance(sampler, str) else sampler
    section = {"type": process, "prediction": prediction, **(process_settings or {})}
    return Diffusion(DiffusionConfig(process=section, sampler=sampler, **settings))


def exact_denoiser(diffusion, weights, means, std):
    """The best possible prediction when each entry of the data is drawn from this Gaussian mixture."""
    weights, means = torch.tensor(weights).double(), torch.tensor(means).double()

    def denoise(noised, times, *_):
        level = diffusion.process.level(times.view(-1, *[1] * (noised.dim() - 1)))
        signal, noise, x = (
            level.signal.double()[..., None],
            level.noise.double()[..., None],
            noised.double()[..., None],
        )
        variance, offsets = (signal * std) ** 2 + noise**2, x - signal * means
        shares = (weights.log() - offsets**2 / (2 * variance)).softmax(-1)
        clean = (shares * (means + signal * std**2 / variance * offsets)).sum(-1)
        epsilon = (shares * noise / variance * offsets).sum(-1)
        velocity = (
            epsilon - clean
            if diffusion.config.process.type == "flow"
            else signal[..., 0] * epsilon - noise[..., 0] * clean
        )
        return {"sample": clean, "noise": epsilon, "velocity": velocity}[
            diffusion.config.process.prediction
        ].to(noised.dtype)

    return denoise


def noise_for(diffusion, *shape):
    return torch.randn(diffusion.sampling_steps + 1, *shape)


def plain_request(count, **parts):
    return Request(torch.zeros(count, 1), **parts)


def test_the_cosine_schedule_by_hand():
    diffusion = build()
    kept = diffusion.process.level(torch.tensor([0, 1, 10]) / 20).signal.square()
    assert kept.tolist() == pytest.approx([1, 1 - 0.007993, 0.49384], abs=1e-5)
    steps = list(diffusion.chain(lambda x, *_: x, noise_for(diffusion, 1), plain_request(1)))
    assert [step.transition.std.item() for step in steps[-3:]] == pytest.approx([0.1232, 0.0758, 0], abs=1e-4)


def test_the_linear_schedule_by_hand():
    process = build(process_settings={"schedule": "linear", "steps": 1000}).process
    kept = process.level(torch.tensor([0.001, 0.999, 1.0])).signal.square()
    assert [1 - kept[0].item(), 1 - (kept[2] / kept[1]).item()] == pytest.approx([1e-4, 0.02], rel=2e-3)


def test_the_shift_moves_the_grid_and_the_training_times():
    process = build("flow", process_settings={"shift": 3}).process
    assert process.grid(2).tolist() == [1, 0.75, 0]
    for times in ("uniform", "logit_normal"):
        process.config.times = times
        assert process.draw_times(20_000, torch.device("cpu")).median().item() == pytest.approx(
            0.75, abs=0.01
        )


def test_training_reaches_every_gaussian_step_and_sampling_visits_only_those():
    process = build(process_settings={"steps": 10}).process
    assert (10 * process.draw_times(500, torch.device("cpu"))).round().unique().tolist() == list(range(1, 11))
    assert (10 * process.grid(3)).tolist() == pytest.approx([10, 7, 3, 0])


@pytest.mark.parametrize(("process", "prediction"), KINDS)
def test_an_exact_prediction_has_no_loss_and_gives_back_the_sample(process, prediction):
    diffusion, clean = build(process, prediction), torch.full((50, 2, 3), 0.7)
    denoise = exact_denoiser(diffusion, [1.0], [0.7], std=0.0)
    assert diffusion.squared_errors(denoise, clean, torch.zeros(50, 1)).max() < 1e-6
    assert diffusion.squared_errors(lambda x, *_: 0 * x, clean, torch.zeros(50, 1)).mean() > 0.1
    assert_close(
        diffusion.sample(denoise, noise_for(diffusion, 50, 2, 3), plain_request(50)), clean, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(("process", "prediction", "sampler"), COMBINATIONS)
def test_every_sampler_recovers_a_known_mixture(process, prediction, sampler):
    fewer_steps = {"steps": 1000} if process == "gaussian" else {}
    diffusion = build(process, prediction, sampler, fewer_steps, sampling_steps=200)
    denoise = exact_denoiser(diffusion, [0.3, 0.7], [-2.0, 1.0], std=0.3)
    samples = diffusion.sample(denoise, noise_for(diffusion, 1000, 2, 3), plain_request(1000))
    low, high = samples[samples < -0.5], samples[samples >= -0.5]
    assert len(low) / samples.numel() == pytest.approx(0.3, abs=0.025)
    assert [low.mean().item(), high.mean().item()] == pytest.approx([-2, 1], abs=0.03)
    assert [low.std().item(), high.std().item()] == pytest.approx([0.3, 0.3], abs=0.02)


def test_euler_maruyama_keeps_the_odes_marginals_all_the_way():
    diffusion = build("flow", "velocity", "euler_maruyama", sampling_steps=200)

    def velocity(x, t, *_):
        """That of data from N(0, 0.25)."""
        return x * (t - (1 - t) * 0.25) / ((1 - t) ** 2 * 0.25 + t**2)

    steps = list(diffusion.chain(velocity, noise_for(diffusion, 20_000), plain_request(20_000)))
    assert all(step.transition.log_prob(step.after).isfinite().all() for step in steps)
    assert diffusion.noisy_steps() == list(range(200))
    # At t = 0.75, 0.5 and 0, the spread is the root of (1 - t)^2 / 4 + t^2.
    spreads = [steps[index].after.std().item() for index in (49, 99, 199)]
    assert spreads == pytest.approx([0.7603, 0.5590, 0.5], abs=0.012)


def test_one_euler_maruyama_step_by_hand():
    diffusion = build("flow", "velocity", "euler_maruyama")
    step = diffusion.transition(lambda x, *_: 2 * x, torch.ones(1), torch.tensor([5]), plain_request(1))
    values = [step.mean.item(), step.std.item(), step.log_prob(step.mean).item()]
    assert values == pytest.approx([0.702, 0.22136, 0.58903], abs=1e-5)
    first = diffusion.transition(lambda x, *_: 2 * x, torch.ones(1), torch.tensor([0]), plain_request(1))
    assert first.std.item() == pytest.approx(0.7)


@pytest.mark.parametrize(
    ("process", "general", "special"),
    [
        ("gaussian", {"type": "ddim", "eta": 1}, "ddpm"),
        ("flow", {"type": "euler_maruyama", "noise_level": 0}, "euler"),
    ],
)
def test_the_general_samplers_reduce_to_the_special_ones(process, general, special):
    first, second = (build(process, "velocity", sampler, sampling_steps=7) for sampler in (general, special))
    noise = noise_for(first, 5, 3)
    assert_close(*(each.sample(lambda x, *_: x.sin(), noise, plain_request(5)) for each in (first, second)))


@pytest.mark.parametrize(
    ("process", "sampler"),
    [("gaussian", "ddpm"), ("gaussian", {"type": "ddim", "eta": 0.5}), ("flow", "euler_maruyama")],
)
def test_log_probabilities_agree_with_torch_and_a_stored_chain_scores_the_same_again(process, sampler):
    diffusion = build(
        process,
        "velocity",
        sampler,
        sampling_steps=4,
        temperature=0.8,
        condition_dropout=0.1,
        guidance_weight=2,
    )
    scale = torch.tensor(0.5, requires_grad=True)

    def denoise(x, times, condition, conditioned):
        return scale * x * times[:, None] + condition * conditioned[:, None]

    fixed = Fixed(torch.tensor([True, False, False]), torch.tensor(3.0))
    request = Request(torch.ones(1, 1), fixed=fixed)
    with torch.no_grad():
        steps = list(diffusion.chain(denoise, noise_for(diffusion, 1, 3), request))
    recorded = torch.cat([step.transition.log_prob(step.after) for step in steps])
    for step, log_prob in zip(steps[:3], recorded, strict=False):
        normal = torch.distributions.Normal(step.transition.mean[0, 1:], step.transition.std[1:])
        assert_close(log_prob[1:], normal.log_prob(step.after[0, 1:]))
    assert (recorded[:, 0] == 0).all()
    before, after = (torch.cat([getattr(step, name) for step in steps]) for name in ("before", "after"))
    again = diffusion.transition(
        denoise, before, torch.arange(4), Request(torch.ones(4, 1), fixed=fixed)
    ).log_prob(after)
    assert_close(again, recorded)
    assert 0 < torch.autograd.grad(again.sum(), scale)[0].abs() < torch.inf


@pytest.mark.parametrize(("weight", "expected", "rows"), [(0, 10, 6), (1, 12, 3), (2.5, 15, 6)])
def test_classifier_free_guidance_takes_one_call_a_step(weight, expected, rows):
    diffusion, calls = build(sampling_steps=2, condition_dropout=0.1, guidance_weight=weight), []

    def denoise(x, times, condition, conditioned):
        calls.append(len(x))
        return 10 + condition * conditioned[:, None]

    samples = diffusion.sample(denoise, noise_for(diffusion, 3, 1), Request(torch.full((3, 1), 2.0)))
    assert samples.flatten().tolist() == pytest.approx([expected] * 3)
    assert calls == [rows, rows]


def test_conditions_are_dropped_at_the_stated_rate():
    seen = []
    build(condition_dropout=0.3).squared_errors(
        lambda x, t, c, kept: seen.append(kept) or x, torch.ones(9000), torch.ones(9000)
    )
    assert seen[0].float().mean().item() == pytest.approx(0.7, abs=0.02)


@pytest.mark.parametrize(("process", "prediction", "sampler"), COMBINATIONS)
def test_fixed_entries_stay_clean_throughout_and_have_no_loss(process, prediction, sampler):
    diffusion, mask, seen = build(process, prediction, sampler), torch.tensor([True, False]), []

    def denoise(x, *_):
        seen.append(x[:, 0])
        return x.sin()

    request = plain_request(4, fixed=Fixed(mask, torch.tensor(5.0)), guide=Guide(lambda x: x.sum(1)))
    assert (diffusion.sample(denoise, noise_for(diffusion, 4, 2), request)[:, 0] == 5).all()
    errors = diffusion.squared_errors(denoise, torch.full((4, 2), 5.0), torch.zeros(4, 1), mask)
    assert (torch.cat(seen) == 5).all()
    assert (errors[:, 0] == 0).all()
    assert (errors[:, 1] > 0).all()


def test_temperature_scales_the_spread_and_clip_bounds_the_sample():
    noise, spreads = torch.randn(21, 500), []
    for temperature in (1, 0.5, 0):
        diffusion = build(temperature=temperature)
        spreads.append(
            diffusion.sample(exact_denoiser(diffusion, [1.0], [0.0], 1.0), noise, plain_request(500)).std()
        )
    assert [(spread / spreads[0]).item() for spread in spreads] == pytest.approx([1, 0.5, 0])
    assert build(clip=0.5).sample(
        lambda x, *_: x + 9, noise, plain_request(500)
    ).max().item() == pytest.approx(0.5)


@pytest.mark.parametrize(("process", "prediction", "sampler"), COMBINATIONS)
def test_a_linear_guide_tilts_a_normal_as_theory_says(process, prediction, sampler):
    """N(0, 1) times exp(1.5x) is N(1.5, 1)."""
    diffusion = build(
        process, prediction, sampler, {"steps": 100} if process == "gaussian" else {}, sampling_steps=100
    )
    request = plain_request(4000, guide=Guide(lambda x: 1.5 * x))
    samples = diffusion.sample(
        exact_denoiser(diffusion, [1.0], [0.0], 1.0), noise_for(diffusion, 4000), request
    )
    assert [samples.mean().item(), samples.std().item()] == pytest.approx([1.5, 1], abs=0.06)


def test_each_guide_step_starts_from_the_last_and_is_clipped():
    level = build("flow").process.level(torch.tensor(0.5))
    moved = [
        Guide(lambda x: -0.5 * x.square(), steps, clip).steer(torch.tensor([8.0]), level, None).item()
        for steps, clip in itertools.product((1, 2), (None, 1.0))
    ]
    assert moved == [4, 7, 2, 6]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (
            {"sampler": {"type": "euler"}},
            r"policy\.diffusion\.sampler\.type: 'euler' does not fit .*'gaussian'.*ddim or ddpm",
        ),
        ({"process": {"type": "flow"}, "sampler": {"type": "ddim"}}, "euler or euler_maruyama"),
        ({"process": {"type": "flow", "prediction": "noise"}}, r"process\.prediction"),
        ({"sampling_steps": 21}, "sampling_steps: is 21, but the process has 20"),
        ({"guidance_weight": 2, "condition_dropout": 0}, "guidance_weight.*condition_dropout"),
    ],
)
def test_parts_that_do_not_fit_are_refused_by_name(settings, words):
    with pytest.raises(UserError, match=words):
        validate_section("policy", {"type": "metadiffuser", "diffusion": settings})
