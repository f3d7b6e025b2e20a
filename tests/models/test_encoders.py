import math

import pytest
import torch
import transformers

import dingen
from dingen.models.encoders.base import spatial_softmax
from dingen.models.encoders.observations import CameraObservations, shifted
from tests.support.spot import drawn, spot_config


def test_spatial_softmax_against_worked_values():
    # The weights are 3/8 at the top left and 1/8 at the five other places.
    maps = torch.zeros(1, 2, 2, 3)
    maps[0, 0, 0, 0], maps[0, 1, 1, 2] = math.log(3), 100
    assert spatial_softmax(maps)[0].tolist() == pytest.approx([-0.25, 1, -0.25, 1])


def test_a_shift_repeats_the_edge():
    images = torch.arange(12.0).view(2, 2, 3, 1)
    moved = shifted(images, torch.tensor([[0, 1], [-1, -1]]))
    assert moved[..., 0].tolist() == [[[1, 2, 2], [4, 5, 5]], [[6, 6, 7], [6, 6, 7]]]


def seeing(shape, **settings):
    """Return the path for a vector, a camera and a discrete value, and a list of the encoder's inputs."""
    parts = ("a", (1,)), ("eye", shape), ("z", ())
    width = math.prod(shape) + 2
    spec = dingen.Spec(
        (width,),
        (0,),
        (1,),
        5,
        0,
        False,
        parts,
        categories=((width - 1, 0, 2),),
        cameras=("eye",),
        image_features=4,
    )
    path, given = (
        CameraObservations(
            spec, dingen.ENCODER_REGISTRY.get("cnn").Config(type="cnn", features=4, **settings)
        ),
        [],
    )
    path.encoders[0].register_forward_pre_hook(lambda _, inputs: given.append(inputs[0]))
    return path, given


@pytest.mark.parametrize(
    ("shape", "as_channels"),
    [
        ((16, 20), lambda image: image[None]),
        ((16, 20, 3), lambda image: image.permute(2, 0, 1)),
        ((4, 16, 20), lambda image: image),
        ((2, 16, 20, 3), lambda image: image.permute(0, 3, 1, 2).flatten(0, 1)),
    ],
)
def test_an_image_reaches_its_encoder_whole_and_the_rest_is_standardised(shape, as_channels):
    (path, given), image = seeing(shape), torch.randint(256, shape).float()
    rows = torch.stack([torch.cat([torch.tensor([a]), image.flatten(), torch.ones(1)]) for a in (1.0, 5.0)])
    path.eval().fit(rows.numpy())
    assert path.features(rows)[:, :4].tolist() == [[-1, 0, 0, 1], [1, 0, 0, 1]]
    torch.testing.assert_close(given[0][1], as_channels(image) / 255)


def test_in_training_a_samples_steps_move_together_and_within_reach():
    path, given = seeing((20, 20), random_shift=0.1)
    rows = torch.zeros(300, 2, 402)
    rows[..., 1 + 10 * 20 + 10] = 255
    path.features(rows)
    places = given[0].flatten(1).argmax(1).view(300, 2)
    assert torch.equal(places[:, 0], places[:, 1])
    assert set(places[:, 0].tolist()) == {20 * y + x for y in range(8, 13) for x in range(8, 13)}


def write_backbone(kind):
    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=16, patch_size=8)
    config = {
        "resnet": lambda: transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1]),
        # With its class token and registers it has 9 tokens, of which only 4 are patches.
        "registers": lambda: transformers.Dinov2WithRegistersConfig(**sizes, num_register_tokens=4),
    }[kind]()
    transformers.AutoModel.from_config(config).save_pretrained(kind)
    with open(f"{kind}/preprocessor_config.json", "w") as file:
        file.write('{"size": 16}')
    return kind


def pretrained(name, iterations=2, **settings):
    config = spot_config("bc", iterations)
    config["policy"]["image_encoder"] = {"type": "pretrained", "name": name, **settings}
    return dingen.serial_pipeline(config, overrides={"policy.model.hidden_sizes": [32]}, run_dir="run")


@pytest.mark.parametrize(("kind", "fine_tune"), [("resnet", True), ("registers", False)])
def test_a_pretrained_model_is_stored_only_if_it_is_trained(kind, fine_tune, cli):
    pretrained(write_backbone(kind), fine_tune=fine_tune)
    encoder = dingen.load_policy("run").observation_scaler.encoders[0]
    now, before = (
        encoder.vision.network.state_dict(),
        transformers.AutoModel.from_pretrained(kind).state_dict(),
    )
    changed = [key for key in now if not torch.equal(now[key], before[key])]
    assert bool(changed) == fine_tune == any("tuned" in key for key in encoder.state_dict())
    assert not [key for key in changed if "running" in key]
    assert encoder._maps(torch.zeros(1, 3, 16, 16)).shape[2:] == ((4, 4) if kind == "resnet" else (2, 2))
    assert cli("export", "run", "--out", "policy.pt2").exit_code == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["facebook/dinov2-small", "microsoft/resnet-50"])
def test_published_weights_learn_the_task(name):
    assert pretrained(name, 60, input_size=64).score > -0.8
    assert dingen.load_policy("run").act(drawn(6, 16)) == pytest.approx(0.5, abs=0.25)
