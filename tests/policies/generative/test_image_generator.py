import copy
from pathlib import Path

import numpy as np
import pytest
import torch

import dingen
from dingen.models.images.autoencoders import RAE
from dingen.train.learner import Learner
from tests.support.files import metrics
from tests.support.images import (
    VISION,
    image_config,
    image_feed,
    tiny_encoder,
    tiny_rae,
    tiny_t5,
    write_bars,
    write_network,
)


def first_loss(policy, source):
    torch.manual_seed(1)
    return policy.loss(source.next_batch(0)).total.item()


@pytest.mark.parametrize(
    "settings",
    [
        {"model": {"type": "mmdit"}, "learn": {"batch_size": 16, "learning_rate": 5e-3, "ema_decay": 0.9}},
        {"diffusion": {"process": {"type": "gaussian"}, "sampler": {"type": "ddim"}, "guidance_weight": 2}},
    ],
)
def test_it_learns_to_draw_the_asked_bar(settings):
    result = dingen.serial_pipeline(
        image_config(**settings), train_iter=200, overrides={"evaluator.samples": 40}
    )
    assert (result.initial_score < 0.75, result.score >= 0.95, result.scored_on) == (
        True,
        True,
        "fresh samples",
    )
    tall = np.mean(dingen.load_policy(result.run_dir).sample("tall", 16), axis=0)
    assert tall.mean(0).std() > 3 * tall.mean(1).std()


def test_an_rae_learns_its_decoder_and_then_draws_through_it():
    config = image_config(
        autoencoder=tiny_rae(), model={"type": "ddt"}, learn={"learning_rate": 5e-3, "batch_size": 16}
    )
    result = dingen.serial_pipeline(config, train_iter=300, overrides={"evaluator.samples": 40})
    assert [*dict.fromkeys(line["stage"] for line in metrics(result.run_dir))] == ["decoder", "generator"]
    assert result.table[-1]["PSNR"] > 20
    assert result.score >= 0.9
    assert not [key for key in dingen.load_policy(result.run_dir).state_dict() if "layernorm" in key]


def test_no_loss_gives_the_encoder_a_gradient_or_changes_it():
    losses = {"perceptual_weight": 1, "adversarial_weight": 0.75}
    policy, source = image_feed(autoencoder=tiny_rae(), decoder=losses, cache=False)
    encoder = policy.autoencoder.encoder.network
    before, logged = copy.deepcopy(encoder.state_dict()), {}
    for stage in policy.stages():
        logged[stage.name] = Learner(policy, stage, 1).step(source.next_batch(0), 0)
    assert {"decoder/perceptual", "discriminator/loss"} < set(logged["decoder"])
    assert set(logged["adversarial decoder"]) - set(logged["decoder"]) == {"decoder/adversarial"}
    assert all(parameter.grad is None for parameter in encoder.parameters())
    assert (policy.training, encoder.training) == (True, False)
    torch.testing.assert_close(encoder.state_dict(), before, rtol=0, atol=0)


def test_the_adversarial_gradient_is_scaled_to_a_share_of_the_other():
    policy, source = image_feed(autoencoder=tiny_rae(noise=0), decoder={"adversarial_weight": 0.75})
    batch, last = source.next_batch(0), policy.autoencoder.output.weight
    plain, both = (
        torch.autograd.grad(own.updates[0].loss(batch).total, last)[0] for own in policy.stages()[:2]
    )
    assert ((both - plain).norm() / plain.norm()).item() == pytest.approx(0.75, rel=1e-2)


def test_the_perceptual_distance_takes_a_convolutional_network_too():
    network = write_network("resnet", "ResNetModel", embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1])
    policy, _ = image_feed(
        autoencoder=tiny_rae(), decoder={"perceptual_weight": 1, "perceptual_model": network}
    )
    first, second = torch.rand(2, 1, 8, 8), torch.rand(2, 1, 8, 8)
    second[0] = first[0]
    same, other = policy.decoder_losses.perceptual.feature_distances(first, second)
    assert same == 0 < other


@pytest.mark.parametrize("class_name", ["Dinov2WithRegistersModel", "ViTModel", "SiglipVisionModel"])
def test_latents_are_the_patches_tokens_without_the_last_norms_scale(class_name):
    encoder = write_network("encoder", class_name, **VISION)
    rae, images = RAE(RAE.Config(encoder=encoder, encoder_size=8), (3, 8, 8)), torch.rand(2, 3, 8, 8)
    prepared = (images - torch.tensor([0.4, 0.5, 0.6])[:, None, None]) / 0.2
    options = {} if "Dino" in class_name else {"interpolate_pos_encoding": True}
    tokens, latents = rae.encoder.network(prepared, **options)[0], rae.encode(images)
    assert latents.shape == (2, *rae.shape) == (2, 16, 2, 2)
    torch.testing.assert_close(latents[:, :, 0, 1], tokens[:, -3])
    torch.testing.assert_close(latents.var(1, correction=0), torch.ones(2, 2, 2), atol=0.01, rtol=0)


def test_latents_are_standardised_and_noised_only_in_training():
    policy, source = image_feed(autoencoder=tiny_rae())
    rae, latents = policy.autoencoder, torch.tensor(np.array(source.logged._latents)).float()
    variance, mean = torch.var_mean(rae.normalised(latents), 0, correction=0)
    assert (mean.abs().max() < 1e-3, variance.median().item()) == (True, pytest.approx(1, abs=0.02))
    torch.testing.assert_close(rae.raw(rae.normalised(latents)), latents)
    assert not torch.equal(rae.train().decode(latents), rae.decode(latents))
    assert torch.equal(rae.eval().decode(latents), rae.decode(latents))


@pytest.mark.parametrize("process", ["flow", "gaussian"])
def test_the_shift_for_a_latents_size_multiplies_the_ratio_of_noise_to_signal(process):
    def ratio(shift_base):
        diffusion = image_feed(diffusion={"process": {"type": process}}, shift_base=shift_base)[0].diffusion
        level = diffusion.process.level(diffusion.times[5])
        return (level.noise / level.signal).item()

    assert ratio(4) == pytest.approx(4 * ratio(None), rel=1e-5)
    assert ratio(4096) == ratio(None)


def test_precomputed_cached_and_live_embeddings_give_one_loss():
    live = {"type": "t5", "name": tiny_t5(), "max_tokens": 4}
    policy, source = image_feed(model={"type": "mmdit"}, embedder=live, cache=False)
    texts = ["wide", "", "tall"]
    np.savez("stored.npz", texts=texts, **policy.embed(texts)._asdict())
    for settings in ({"embedder": live}, {"embedder": {"type": "precomputed", "path": "stored.npz"}}):
        other, other_source = image_feed(model={"type": "mmdit"}, **settings)
        other.denoiser.load_state_dict(policy.denoiser.state_dict())
        assert first_loss(other, other_source) == pytest.approx(first_loss(policy, source), rel=1e-6)


def test_a_dropped_condition_is_the_empty_prompt():
    policy, _ = image_feed(
        model={"type": "mmdit"}, embedder={"type": "t5", "name": tiny_t5(), "max_tokens": 4}
    )
    denoise = policy.conditioned(policy.denoiser, policy.embed(["a tall bar", ""]))
    inputs = torch.randn(1, 1, 8, 8).expand(3, -1, -1, -1), torch.full((3,), 0.5)
    dropped, empty, kept = denoise(*inputs, torch.tensor([0, 1, 0]), torch.tensor([False, True, True]))
    torch.testing.assert_close(dropped, empty)
    assert not torch.allclose(dropped, kept, atol=1e-4)


def test_cached_latents_follow_the_encoder_its_size_and_the_images():
    def is_fresh(**settings):
        policy, source = image_feed(autoencoder=rae | settings)
        batch = source.next_batch(0)
        return torch.allclose(batch["latents"], policy.encode(batch["pixels"]), atol=0.01)

    rae = tiny_rae()
    assert is_fresh() and is_fresh(encoder_size=12)
    tiny_encoder(seed=1)
    assert is_fresh()
    Path("encoder/preprocessor_config.json").write_text('{"size": 16}')
    assert is_fresh()
    Path("bars/tall").rename("bars/zzz")
    assert is_fresh()


def test_a_run_resumes_to_the_same_bits_across_its_stages():
    @dingen.HOOK_REGISTRY.register("fail_once")
    class FailOnce(dingen.Hook):
        def after_step(self, training):
            if training.train_iter == 3 and not Path("failed").exists():
                Path("failed").touch()
                raise OSError("gone")

    config = image_config(autoencoder=tiny_rae(), decoder={"share": 0.7, "adversarial_weight": 0.5})
    config |= {"hooks": {"fail_once": {}}}
    with pytest.raises(OSError, match="gone"):
        dingen.serial_pipeline(config, run_dir="cut", train_iter=6)
    runs = [
        dingen.serial_pipeline(config, run_dir=name, train_iter=6, resume=True) for name in ("cut", "whole")
    ]
    torch.testing.assert_close(
        *(dingen.load_policy(own.run_dir).state_dict() for own in runs), rtol=0, atol=0
    )
    tiny_encoder(seed=1)
    with pytest.raises(dingen.UserError, match="is not the model that the checkpoint was trained from"):
        dingen.load_policy("whole")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"env.type": "gym_pendulum", "dataset.type": "images"}, "Set env.type to images"),
        ({"evaluator": {"type": "answers", "samples": 1}}, "scores text"),
        ({"dataset.path": "nowhere"}, "there is no"),
        ({"dataset.class_names": ["one"]}, "there are 2 classes"),
        ({"env.rewards": {"format": {}}}, "judges text, and not images"),
        ({"policy.autoencoder": {"type": "rae", "encoder": "bars"}}, "Cannot load the vision model"),
        ({"policy.autoencoder.type": "rae", "policy.decoder.share": 0}, "would stay untrained"),
    ],
)
def test_a_mistake_is_named_before_any_folder_is_made(overrides, message):
    config = image_config() | {"evaluator": {}}
    with pytest.raises(dingen.UserError, match=message):
        dingen.serial_pipeline(config, overrides=overrides, run_dir="run")
    assert not Path("run").exists()


def test_the_usual_patch_fits_the_width_and_a_network_that_is_too_narrow_is_warned_of(caplog):
    colour = {"dataset": {"size": 12, "channels": 3}}
    assert image_feed(colour)[0].denoiser.patches.side == 2
    assert image_feed(colour, model={"width": 8})[0].denoiser.patches.side == 1
    image_feed(model={"type": "ddt", "patch": 8})
    assert "narrower" not in caplog.text
    image_feed(model={"patch": 8})
    assert "narrower" in caplog.text


def test_captions_need_a_text_embedder_and_are_scored_by_distance():
    for file in write_bars().rglob("*.png"):
        file.with_suffix(".txt").write_text(f"a {file.parent.name} bar {file.stem}")
    with pytest.raises(dingen.UserError, match=r"policy\.embedder\.type=t5"):
        dingen.serial_pipeline(image_config())
    result = dingen.serial_pipeline(image_config(embedder={"type": "t5", "name": tiny_t5(), "max_tokens": 6}))
    assert (result.scored_on, result.score) == ("held-out prompts", -result.table[0]["Fréchet (pixels)"])
