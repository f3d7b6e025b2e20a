"""`pipeline.shard`, with real processes on Gloo."""

import json
import sys
from pathlib import Path

import pytest
import torch
import transformers

import dingen
from tests.support.files import metrics, stored_result
from tests.support.language import language_config, long_rope, write_tiny_model
from tests.support.toy import toy_config

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="starts ranks")
# The config runs in every rank, so it can watch each one's optimiser and break its saves.
CONFIG = """
import json, os, signal
import safetensors.torch
from torch.optim.optimizer import register_optimizer_step_post_hook

def note_share(optimiser, *_):
    tensors = [t for p, state in optimiser.state.items() for t in (p, p.grad, *state.values()) if t.dim()]
    storages = [(t.to_local() if hasattr(t, "to_local") else t).untyped_storage() for t in tensors]
    held = sum({{storage.data_ptr(): storage.nbytes() for storage in storages}}.values())
    with open(f"share{{os.environ['RANK']}}", "w") as file:
        json.dump(held / sum(4 * t.numel() for t in tensors), file)

def save_or_die(tensors, file, save=safetensors.torch.save_file):
    if "learner" in file.name and os.path.exists("run/ckpt/iter_000000002") and os.path.exists("die"):
        os.remove("die")
        os.kill(os.getpid(), signal.SIGKILL)
    save(tensors, file)

def even(responses):
    if os.environ.get("RANK") == "0" and os.path.exists("run/ckpt/iter_000000002") and os.path.exists("fail"):
        raise KeyError("the judge is down")
    return [len(text) % 2 for text in responses]

if "RANK" in os.environ:
    register_optimizer_step_post_hook(note_share)
    safetensors.torch.save_file = save_or_die
main_config = {config!r}
main_config["env"]["rewards"] = dict(even=even)
"""


def write_config(tiny, **policy):
    """Ranks get unequal numbers of prompts and of micro-batches, and their responses end at other times."""
    learn = {"batch_size": 5, "micro_batch_size": 2, "learning_rate": 1e-3, "ema_decay": 0.5}
    config = language_config(tiny, max_new_tokens=12, learn=learn, **policy)
    config["pipeline"] |= {"save_freq": 2, "precision": "fp32", "peer_timeout": 10}
    config |= {"collector": {"group_size": 3, "epochs": 2}, "evaluator": {"batch_size": 7, "samples": 1}}
    Path("config.py").write_text(CONFIG.format(config=config))


@pytest.fixture
def sharded(python):
    command = "-m", "dingen", "-m", "distributed_pipeline", "-c", "config.py", "--run-dir", "run"
    return lambda count, *words: python(*command, "--nproc", count, "-o", "pipeline.shard=true", *words)


def assert_as_one_process():
    one = dingen.serial_pipeline("config.py", run_dir="one")
    for key in ("loss", "grad_norm", "reward", "length"):
        ours, theirs = ([line[key] for line in metrics(Path(run)) if key in line] for run in ("run", "one"))
        assert len(ours) == 4
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)
    assert stored_result(Path("run"))["score"] == one.score
    torch.testing.assert_close(
        *(dingen.load_policy(run).state_dict() for run in ("run", "one")), rtol=0, atol=1e-4
    )


def test_two_shards_give_what_one_process_does_and_each_holds_half(tiny_model, sharded, cli):
    write_config(tiny_model, kl_weight=0.1)
    outcome = sharded(2)
    assert outcome.returncode == 0, outcome.stderr
    assert [json.loads(Path(f"share{rank}").read_text()) for rank in (0, 1)] == pytest.approx(
        [0.5, 0.5], abs=0.02
    )
    assert_as_one_process()
    assert cli("export", "run", "--out", "model").exit_code == 0
    exported = transformers.AutoModelForCausalLM.from_pretrained("model").state_dict()
    torch.testing.assert_close(exported, dingen.load_policy("run").model.plain.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("gathers", [False, True])
def test_adapters_on_tied_weights_are_sharded_too(sharded, gathers):
    write_config(
        write_tiny_model("tied", tie_word_embeddings=True), kl_weight=0.1, model={"lora": {"rank": 3}}
    )
    outcome = sharded(2, "-o", f"pipeline.gather_to_sample={gathers}")
    assert outcome.returncode == 0, outcome.stderr
    assert_as_one_process()


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 3])
def test_after_a_kill_during_a_save_the_checkpoint_before_resumes_in_any_number_of_processes(sharded, count):
    write_config(write_tiny_model("tied", tie_word_embeddings=True))
    Path("die").touch()
    assert sharded(2).returncode != 0
    assert [path.name for path in Path("run/ckpt").glob("iter_*")] == ["iter_000000002"]
    outcome = sharded(count, "--resume")
    assert outcome.returncode == 0, outcome.stderr
    assert_as_one_process()


@pytest.mark.slow
def test_a_reward_that_fails_on_the_leader_ends_all_ranks(tiny_model, sharded):
    write_config(tiny_model)
    Path("fail").touch()
    errors = sharded(2).stderr
    assert ("the judge is down" in errors, "Traceback" in errors) == (True, False)


@pytest.mark.parametrize(
    ("mode", "changes", "words"),
    [
        ("serial", {}, "this mode uses one"),
        ("sebulba", {}, "does not suit sebulba_pipeline"),
        ("distributed", {"pipeline.compile": "true"}, "pipeline.compile=true"),
        ("distributed", {"policy.model.name": "long"}, "LongRoPE"),
        ("distributed", {"hooks.peek.type": "peek"}, "only_watches"),
        ("distributed", None, "does not suit the policy 'prompt_dt'"),
    ],
)
def test_what_cannot_be_sharded_is_refused_by_name(tiny_model, cli, mode, changes, words):
    dingen.HOOK_REGISTRY.register("peek")(type("Peek", (dingen.Hook,), {"__module__": __name__}))
    write_tiny_model("long", **long_rope(8))
    Path("config.json").write_text(
        json.dumps(toy_config() if changes is None else language_config(tiny_model))
    )
    settings = [word for pair in (changes or {}).items() for word in ("-o", "=".join(pair))]
    outcome = cli("-m", f"{mode}_pipeline", "-c", "config.json", "-o", "pipeline.shard=true", *settings)
    assert (outcome.exit_code, words in outcome.output, Path("runs").exists()) == (2, True, False), (
        outcome.output
    )
