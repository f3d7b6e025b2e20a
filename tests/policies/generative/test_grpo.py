"""Language models as policies, on a tiny random one."""

import json
import math
import re
import shutil
from pathlib import Path

import pytest
import torch

import dingen
from dingen.models.language.token_tree import token_tree
from dingen.tasks.text.answers import pass_at
from dingen.train.execution import Execution
from dingen.train.gradients import Gradients
from tests.support.files import metrics, same_weights
from tests.support.language import group_collector, language_config, long_rope, write_tiny_model

KEEP_ALL = {"collector.drop_groups_without_signal": False}
QWEN3_NEXT = {
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_{own}_head_dim": 8 for own in ("key", "value")},
    **{f"linear_num_{own}_heads": 1 for own in ("key", "value")},
    "mlp_only_layers": [0, 1],
}


def plain_log_probs(policy, batch):
    """Score each response alone, unpadded, through transformers' own forward pass."""
    found = torch.zeros(batch["ids"].shape)
    for group, prompt in enumerate(batch["prompt_ids"]):
        prompt = prompt[batch["prompt_mask"][group]]
        for member, response in enumerate(batch["ids"][group]):
            response = response[batch["mask"][group, member]]
            logits = policy.model.model(torch.cat([prompt, response])[None]).logits[0, len(prompt) - 1 : -1]
            table = (logits / policy.config.temperature).log_softmax(-1)
            found[group, member, : len(response)] = table.gather(1, response[:, None])[:, 0]
    return found


@pytest.mark.parametrize(
    ("architecture", "settings", "as_tree"),
    [
        ("llama", {"attention_dropout": 0.5}, True),
        ("llama", {"max_position_embeddings": 20}, False),
        ("gpt2", {}, True),
        ("gemma2", {"final_logit_softcapping": 0.5}, True),
        ("gemma2", {"sliding_window": 3}, False),
        ("granite", {"logits_scaling": 0.5}, True),
        ("mpt", {}, False),
    ],
)
def test_generation_training_and_the_plain_computation_agree_in_log_probs_and_gradient(
    architecture, settings, as_tree, tmp_path, monkeypatch
):
    monkeypatch.setattr("dingen.models.language.decoding.LOGITS_AT_ONCE", 70)
    model = write_tiny_model(tmp_path / "model", architecture, **settings)
    collector = group_collector(model, KEEP_ALL | {"collector.group_size": 16}, temperature=0.7, stop=["."])
    policy, (batch,) = collector.policy.train(), collector.batches(0)
    assert len(batch["prompt_mask"].sum(1).unique()) > 1 < len(batch["mask"].sum(2).unique())
    assert len(batch["ids"].flatten(0, 1)) > sum(len(group.unique(dim=0)) for group in batch["ids"])
    monkeypatch.setattr(policy.model, "hidden_states" if as_tree else "tree_states", None)
    assert_plain(policy, batch)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("qwen3_next", QWEN3_NEXT),
        (
            "jamba",
            {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1},
        ),
        ("minimax", {"num_local_experts": 2, "block_size": 4}),
        ("llama", long_rope(10)),
    ],
)
def test_a_model_whose_cache_is_no_shortcut_is_scored_plainly(architecture, settings, tmp_path):
    model = write_tiny_model(tmp_path / "model", architecture, **settings)
    collector = group_collector(model, KEEP_ALL | {"collector.group_size": 3})
    (batch,) = collector.batches(0)
    lengths = batch["prompt_mask"].sum(1, keepdim=True) + batch["mask"].sum(2)
    assert lengths.min() <= 10 < lengths.max()
    assert_plain(collector.policy, batch)


@pytest.mark.parametrize(
    "spoil", [torch.Tensor.detach, lambda keys: keys.exp().log_()], ids=["cut", "overwritten"]
)
def test_a_backward_pass_finds_a_cache_that_spoils_the_gradient(spoil, tiny_model, monkeypatch):
    import transformers

    assert group_collector(tiny_model).policy.model.trains_through_cache
    update = transformers.DynamicCache.update
    monkeypatch.setattr(
        transformers.DynamicCache,
        "update",
        lambda cache, *arguments, **options: tuple(map(spoil, update(cache, *arguments, **options))),
    )
    model = group_collector(tiny_model).policy.model
    assert (model.samples_through_cache, model.trains_through_cache) == (True, False)


def assert_plain(policy, batch):
    ours, plain, weights = (
        policy.log_probs(batch),
        plain_log_probs(policy, batch),
        torch.randn(batch["ids"].shape),
    )
    torch.testing.assert_close((ours, batch["log_probs"]), (plain, plain), rtol=1e-4, atol=1e-4)
    gradients = (
        torch.autograd.grad((own * weights).sum(), list(policy.parameters())) for own in (ours, plain)
    )
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_a_tree_holds_each_shared_beginning_once():
    sequences, cpu = [[5, 6, 7], [5, 8], [5, 6], [6]], torch.device("cpu")
    tree = token_tree(sequences, 5, cpu)
    assert (tree.ids.tolist(), tree.paths) == ([5, 6, 7, 8, 6], [[0, 1, 2], [0, 3], [0, 1], [4]])
    assert [row.nonzero().flatten().tolist() for row in tree.sees] == [[0], [0, 1], [0, 1, 2], [0, 3], [4]]
    assert token_tree(sequences, 4, cpu) is None


def test_the_gradient_keeps_no_logits_of_the_whole_batch(tmp_path, monkeypatch):
    monkeypatch.setattr("dingen.models.language.decoding.LOGITS_AT_ONCE", 5 * 777)
    collector = group_collector(write_tiny_model(tmp_path / "model", vocab_size=777), KEEP_ALL)
    (batch,), shapes = collector.batches(0), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda own: shapes.append(own.shape) or own, lambda own: own
    ):
        collector.policy.loss(batch)
    assert (len(shapes) > 20, [shape for shape in shapes if 777 in shape]) == (True, [])


def test_sampling_follows_the_models_distribution_and_the_greedy_response_is_transformers(tiny_model):
    policy = group_collector(tiny_model, temperature=0.5).policy
    responses, kept = policy.generate([dingen.Prompt("ab1")], [0], 6000, greedy=1)
    prompt = kept["prompt_ids"][kept["prompt_mask"]][None]
    assert policy.model.tokenizer.decode(prompt[0]) == "ab1. "
    expected = (policy.model.model(prompt).logits[0, -1] / 0.5).softmax(-1)
    torch.testing.assert_close(
        kept["ids"][0, :, 0].bincount(minlength=10) / 6000, expected, atol=0.02, rtol=0
    )
    theirs = policy.model.model.generate(prompt, do_sample=False, max_new_tokens=4, pad_token_id=0)[0, 5:]
    assert kept["ids"][0, 0][kept["mask"][0, 0]].tolist() == theirs.tolist()
    assert policy.answer("ab1") == responses.responses[0]


def test_a_response_ends_with_its_first_stop_token_which_is_learned_and_not_shown(tiny_model):
    policy = group_collector(tiny_model, stop=["."]).policy
    responses, kept = policy.generate([dingen.Prompt("a")], [0], 200)
    stops = torch.isin(kept["ids"], policy.stop_tokens) & kept["mask"]
    assert torch.equal(kept["mask"], stops.cumsum(-1) - stops.long() == 0)
    assert ("." in "".join(responses.responses), set(responses.lengths)) == (False, {1, 2, 3, 4})


def test_rewards_see_special_tokens_and_a_stop_token_that_they_name(tiny_model):
    patterns = {"tag": "<unknown>", "stop": r"1\<end\>", "last": "1$", "text": "1[^0-3ab .]e"}
    rewards = {name: {"type": "format", "pattern": pattern} for name, pattern in patterns.items()}
    collector = group_collector(tiny_model, {"env.rewards": rewards | {"exact_match": {}}})
    responses, kept = collector.policy.generate([dingen.Prompt("a", "1")], [0], 1000)
    rows = [tuple(ids[mask].tolist()) for ids, mask in zip(kept["ids"][0], kept["mask"][0], strict=True)]
    parts = collector.family.judge(responses).parts
    found = {
        row: tuple(parts[name][at] for name in [*patterns, "exact_match"]) for at, row in enumerate(rows)
    }
    end, tag, one = 0, 1, 3
    assert (found[one, end], found[tag, one, end]) == ((0, 1, 1, 0, 1), (1, 1, 1, 0, 1))
    assert responses.responses[rows.index((tag, one, end))] == "<unknown>1"
    assert all(scores[0] == (tag in row) for row, scores in found.items())


@pytest.mark.parametrize(
    ("iterations", "signal_at", "groups"), [(2, None, ["12"]), (8, None, ["36"]), (8, 1, [])]
)
def test_a_run_without_any_signal_is_warned_of_once(iterations, signal_at, groups, tiny_model, caplog):
    collector = group_collector(tiny_model)
    for done in range(iterations):
        rewards = torch.tensor([[0.5, 0.5 + (done == signal_at)]] * 6)
        collector.minibatches({"rewards": rewards, "successes": rewards > 1}, done, False)
    collector.close()
    assert (
        re.findall(r"No group has had any signal.* last (\d+),.*\(0.5\).*begins_right", caplog.text) == groups
    )


def by_hand(tiny_model, **settings):
    """Responses of 1 and 3 tokens have the advantages 1 and -1, and the ratio 1."""
    policy, mask = (
        group_collector(tiny_model, **settings).policy,
        torch.tensor([[[1, 0, 0, 0], [1, 1, 1, 0]]]).bool(),
    )
    log_probs = torch.zeros(1, 2, 4, requires_grad=True)
    policy.log_probs = lambda batch, model=None: log_probs + (0.5 if model else 0.0)
    batch = {"mask": mask, "advantages": torch.tensor([[1.0, -1.0]]), "counted": torch.tensor([True])}
    return policy.loss(batch | {"log_probs": torch.zeros(1, 2, 4)}), log_probs


@pytest.mark.parametrize(("averaging", "expected"), [("sequence", 0), ("constant", 0.25), ("token", 0.5)])
def test_each_way_of_averaging(averaging, expected, tiny_model):
    loss, _ = by_hand(tiny_model, averaging=averaging)
    assert (loss.total / loss.count).item() == pytest.approx(expected, abs=1e-6)


def test_the_advantage_reaches_every_response_token_and_no_padding(tiny_model):
    loss, log_probs = by_hand(tiny_model)
    assert torch.autograd.grad(loss.total, log_probs)[0].tolist() == [[[-1, 0, 0, 0], [1, 1, 1, 0]]]


def test_the_kl_term_by_hand(tiny_model):
    loss, _ = by_hand(tiny_model, kl_weight=2.0)
    assert (loss.total / loss.count).item() == pytest.approx(0.5 + 2 * 0.1487, abs=1e-3)


def test_padding_and_tokens_after_the_stop_change_nothing(tiny_model):
    collector = group_collector(tiny_model)
    (batch,) = collector.batches(0)
    spoilt = {
        "ids": batch["ids"].masked_fill(~batch["mask"], 5),
        "prompt_ids": batch["prompt_ids"].masked_fill(~batch["prompt_mask"], 3),
    }
    torch.testing.assert_close(*(collector.policy.log_probs(own) for own in (batch, batch | spoilt)))


@pytest.mark.parametrize("averaging", ["token", "sequence"])
def test_micro_batches_give_the_whole_batchs_gradient(averaging, tiny_model):
    collector, found = group_collector(tiny_model, averaging=averaging), []
    policy, (batch,) = collector.policy, collector.batches(0)
    for policy.config.learn.micro_batch_size in (None, 1):
        loss = Gradients(policy, *policy.updates(), Execution())(batch)["loss"]
        found.append((loss, [parameter.grad for parameter in policy.parameters()]))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_the_reference_stays_the_pretrained_model(lora, tiny_model):
    collector = group_collector(tiny_model, kl_weight=0.1, model={"lora": lora})
    policy, (batch,) = collector.policy, collector.batches(0)
    assert (policy.loss(batch).metrics["reference_kl"] < 1e-8, policy.reference is None) == (True, bool(lora))
    for parameter in policy.updates()[0].parameters:
        parameter.data += 0.05 * torch.randn_like(parameter)
    found = policy.loss(batch).metrics
    gaps = (batch["log_probs"] - policy.log_probs(batch))[batch["mask"]]
    assert found["reference_kl"].item() == pytest.approx((gaps.exp() - gaps - 1).mean().item(), rel=1e-3)


@pytest.mark.parametrize(("name", "expected"), [("grpo", [1.5, -0.5]), ("mapo", [1.875, -0.625])])
def test_one_success_in_four_reaches_the_loss_and_groups_without_signal_are_dropped(
    name, expected, tiny_model
):
    overrides = {"collector.group_size": 4, "policy.learn.batch_size": 3, "env.success": "set"}
    overrides["env.rewards"] = {
        "begins_right": {"weight": 0},
        "set": lambda responses: [1, 0, 0, 0] + [0] * 4 + [1] * 4,
    }
    collector = group_collector(tiny_model, overrides, advantage={"type": name})
    (batch,) = collector.batches(0)
    assert batch["advantages"].tolist() == [pytest.approx([*expected, *expected[1:] * 2], abs=1e-3)]
    assert [value for key, value in collector.take_metrics() if key == "groups_without_signal"] == [0, 1, 1]


@pytest.mark.parametrize("epochs", [1, 2])
def test_stale_samples_are_weighted_and_not_clipped(epochs, tiny_model):
    collector = group_collector(tiny_model, {"collector.epochs": epochs})
    policy, collector.played = collector.policy, collector.play(0)._replace(is_stale=True)
    for parameter in policy.parameters():
        parameter.data += 0.03 * torch.randn_like(parameter)
    batch = next(collector.batches(0))
    weights = (policy.log_probs(batch) - batch["behaviour_log_probs"]).exp().clamp(max=2)
    loss = policy.loss(batch)
    assert (loss.metrics["clip_fraction"], weights.max() > 1.2) == (0, True)
    torch.testing.assert_close(
        loss.total, -(weights * batch["advantages"][..., None])[batch["mask"]].sum(), rtol=1e-3, atol=1e-3
    )


def test_each_pass_asks_every_training_prompt_once_and_no_scored_one(tiny_model):
    collector = group_collector(tiny_model, {"policy.learn.batch_size": 30, "evaluator.split": "validation"})
    first, second = (
        [own.text for done in dones for own in collector.prompts_of(done)] for dones in ((0, 1, 2), (3, 4, 5))
    )
    assert (len(set(first)), sorted(first), first == second) == (90, sorted(second), False)
    assert not set(first) & {own.text for own in collector.family.scored_prompts}


def test_pass_at_k_by_hand():
    assert [pass_at(k, 4, 1) for k in (1, 2, 4)] == pytest.approx([0.25, 0.5, 1])
    assert (pass_at(2, 5, 2), pass_at(3, 5, 0)) == pytest.approx((0.7, 0))


@pytest.mark.parametrize(
    "changes",
    [{}, {"advantage.type": "mapo"}, {"model.lora.rank": 8, "learn.learning_rate": 3e-3, "kl_weight": 0.01}],
    ids=["grpo", "mapo", "lora"],
)
def test_it_learns_and_its_export_answers_alike_in_transformers(changes, tiny_model, cli):
    import transformers

    overrides = {f"policy.{key}": value for key, value in changes.items()} | {"policy.learn.batch_size": 16}
    result = dingen.serial_pipeline(
        language_config(tiny_model, max_new_tokens=1), overrides=overrides, train_iter=80
    )
    assert (result.initial_score < 0.4, result.score > 0.9, result.scored_on) == (
        True,
        True,
        "held-out prompts",
    )
    assert result.table[0]["sampled accuracy"] <= result.table[0]["pass@4"]
    assert cli("export", result.run_dir, "--out", "tuned-1.5b").exit_code == 0
    model = transformers.AutoModelForCausalLM.from_pretrained("tuned-1.5b")
    tokenizer, policy = (
        transformers.AutoTokenizer.from_pretrained("tuned-1.5b"),
        dingen.load_policy(result.run_dir),
    )
    ids = tokenizer.apply_chat_template(
        [{"role": "user", "content": "bab2"}], add_generation_prompt=True, return_tensors="pt"
    )["input_ids"]
    torch.testing.assert_close(model(ids).logits, policy.model.model(ids).logits, rtol=1e-3, atol=1e-3)


def test_a_resumed_run_is_the_unbroken_one_and_keeps_no_frozen_weights(tiny_model):
    config = language_config(tiny_model, model={"train_embeddings": False}, kl_weight=0.1)
    whole = dingen.serial_pipeline(config)
    dingen.serial_pipeline(config, run_dir="cut", train_iter=2)
    assert same_weights(whole.run_dir, dingen.serial_pipeline(config, run_dir="cut", resume=True).run_dir)
    assert not [
        name for name in dingen.load_policy("cut").state_dict() if "embed" in name or "reference" in name
    ]
    Path("prompts.jsonl").write_text(Path("prompts.jsonl").read_text().replace('"3"', '"2"'))
    with pytest.raises(dingen.UserError, match="The training data is not what"):
        dingen.serial_pipeline(run_dir="cut", resume=True, train_iter=6)


def test_a_checkpoint_is_refused_if_its_pretrained_model_has_changed(tmp_path):
    config = language_config(write_tiny_model(tmp_path / "model"), model={"lora": {}})
    run_dir = dingen.serial_pipeline(config, train_iter=1).run_dir
    write_tiny_model(tmp_path / "model", seed=1)
    with pytest.raises(dingen.UserError, match="is not the model that the checkpoint was trained from"):
        dingen.load_policy(run_dir)


def test_with_no_signal_at_all_nothing_changes_and_the_report_shows_text_as_text(tiny_model):
    config = language_config(tiny_model, max_prompt_tokens=40)
    rows = [{"prompt": f"<script>{number}</script>", "answer": "<b>never"} for number in range(21)]
    Path("prompts.jsonl").write_text(json.dumps(rows))
    result = dingen.serial_pipeline(config)
    assert [(line["loss"], line["groups_without_signal"]) for line in metrics(result.run_dir)] == [(0, 1)] * 4
    stored, page = (
        json.loads((result.run_dir / "evaluation.json").read_text()),
        (result.run_dir / "report.html").read_text(),
    )
    assert stored["examples"] == stored["initial"]["examples"] != []
    assert ("&lt;script&gt;" in page, "<script>" in page, "<b>never" in page) == (True, False, False)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"policy.max_prompt_tokens": 7},
            r'max_prompt_tokens is 7, but the prompt "baaaa\d" \(.*line \d+\) has 8',
        ),
        ({"policy.max_new_tokens": 599}, "takes 600 tokens"),
        ({"dataset.columns.answer": "gold"}, "has no column 'gold'"),
        ({"dataset.path": None}, "dataset.path is missing"),
        ({"policy.model.name": "no/such/folder"}, "Cannot load the language model 'no/such/folder'"),
        ({"policy.model.name": "no weights"}, "Cannot load the language model"),
        ({"policy.model.name": "no tokenizer"}, "Cannot load the language model"),
        (
            {"policy.model.chat_template": "{{ raise_exception('no') }}"},
            "The chat template fails on the prompt",
        ),
        ({"policy.model.lora.targets": ["nothing"]}, "policy.model.lora.targets"),
        ({"policy.model.dtype": "bfloat16"}, "would round small updates away"),
        ({"policy.stop": ["ab"]}, "is 2 tokens"),
        ({"collector.group_size": 1}, "collector.group_size: should be greater than or equal to 2"),
        ({"collector.all_tasks": True}, "collector.all_tasks: is for a family of tasks"),
        ({"policy.advantage.type": "gae"}, "'gae' does not fit here"),
        ({"evaluator.type": "episodes"}, "Leave evaluator.type out"),
    ],
)
def test_a_mistake_gets_one_message_before_any_work(changes, message, tiny_model):
    for name, pattern in (("no weights", "*.safetensors"), ("no tokenizer", "tokenizer*")):
        shutil.copytree(tiny_model, name, ignore=shutil.ignore_patterns(pattern))
    with pytest.raises(dingen.UserError, match=message):
        dingen.serial_pipeline(language_config(tiny_model), overrides=changes)
    assert not Path("runs").exists()


def test_the_mean_loss_is_finite_with_a_frozen_model_in_bfloat16(tiny_model):
    result = dingen.serial_pipeline(language_config(tiny_model, model={"dtype": "bfloat16", "lora": {}}))
    assert all(math.isfinite(line["loss"]) and line["kl"] < 1e-3 for line in metrics(result.run_dir))
