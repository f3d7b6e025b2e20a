import numpy as np
import pytest
import torch

import dingen
from dingen import Prompt, Responses
from dingen.tasks.images.files import ImageFiles
from tests.support.images import CLIP_TEXT, VISION, write_bars, write_network, write_tokenizer


def reward(kind, **settings):
    component = dingen.REWARD_REGISTRY.get(kind)
    return component(component.Config(type=kind, **settings))


def batch_of(images, texts=None, group_size=1):
    return Responses(
        [Prompt(text) for text in texts or [""] * len(images)], list(images), group_size=group_size
    )


def test_the_classifier_rewards_the_asked_class_or_a_fixed_one():
    images = ImageFiles(ImageFiles.Config(path=str(write_bars())), None).images()
    batch = batch_of(torch.tensor(images[np.array([0, 0, 39])]) / 255, ["tall", "wide", "wide"])
    for settings, expected in (({}, [1, 0, 1]), ({"target": "tall"}, [1, 1, 0])):
        classifier = reward("classifier", **settings)
        classifier.check(batch.prompts, images)
        scores = classifier(batch)
        assert (scores.rewards, scores.successes) == (pytest.approx(expected, abs=0.1), expected)
    with pytest.raises(dingen.UserError, match="Did you mean 'tall'"):
        reward("classifier", target="tal").check(batch.prompts, images)


def test_a_pretrained_classifier_is_asked_by_its_labels():
    name = write_network("vit", "ViTForImageClassification", id2label={0: "cat", 1: "Dog, hound"}, **VISION)
    classifier, batch = reward("classifier", name=name), batch_of(torch.rand(2, 3, 8, 8), ["hound", "cat"])
    classifier.check(batch.prompts)
    chances = classifier._network(batch.images).softmax(-1)
    assert classifier(batch).rewards == [chances[0, 1].item(), chances[1, 0].item()]
    with pytest.raises(dingen.UserError, match="has no class 'bird'"):
        classifier.check([Prompt("bird")])


def test_a_flat_image_is_more_compressible_than_a_slope_and_that_more_than_noise():
    images = [torch.full((1, 32, 32), 0.5), torch.linspace(0, 1, 32).expand(1, 32, 32), torch.rand(1, 32, 32)]
    flat, slope, noise = reward("compressibility")(batch_of(images))
    assert flat == 1 > slope > 0.8 > 0.3 > noise


def test_clip_compares_each_image_with_its_own_prompt():
    write_tokenizer("clip")
    clip = reward(
        "clip_similarity",
        name=write_network("clip", "CLIPModel", text_config=CLIP_TEXT, vision_config=VISION),
    )
    images, network = torch.rand(3, 3, 16, 16), clip._clip.network
    prepared = (images - torch.tensor([0.4, 0.5, 0.6])[:, None, None]) / 0.2
    expected = [
        network(torch.tensor([ids]), image[None]).logits_per_image.item() / network.logit_scale.exp().item()
        for ids, image in zip([[6, 7, 3], [4, 3], [6, 7, 3]], prepared, strict=True)
    ]
    assert clip(batch_of(images, ["a bar", "tall", "a bar"])) == pytest.approx(expected, abs=1e-5)


def longer(first, second):
    return [(1 + np.sign(len(one) - len(other))) / 2 for one, other in zip(first, second, strict=True)]


@pytest.mark.parametrize("judge", [longer, lambda responses: [len(own) for own in responses]])
def test_a_win_rate_counts_a_tie_as_half_and_keeps_groups_apart(judge):
    batch = batch_of(["a", "bbb", "cc", "dddd", "eeee", "fffff"], group_size=3)
    assert reward("win_rate", judge=judge, pairs_at_once=4)(batch) == [0, 1, 0.5, 0.25, 0.25, 1]


def test_a_judge_that_gives_no_share_of_a_win_is_named():
    with pytest.raises(dingen.UserError, match=r"'judge' gave -1\.0 .* from 0 to 1"):
        reward("win_rate", judge=lambda first, second: [-1] * len(first))(batch_of(["a", "b"], group_size=2))
