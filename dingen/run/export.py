"""Writing a policy as ONNX or as a `torch.export` program, which acts without dingen."""

import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dingen.errors import UserError, cause_of, writing
from dingen.policies.actor import Portable
from dingen.policies.base import Policy
from dingen.utils.extras import import_extra
from dingen.utils.files import new_file, new_folder

SUFFIXES = (".onnx", ".pt2")
NOTES = "dingen.json"
_CHECKED_ENVIRONMENTS = 3
_TOLERANCE = 1e-3


class _Exported(nn.Module):
    def __init__(self, policy: Policy, portable: Portable) -> None:
        super().__init__()
        self.policy, self._step = policy, portable.step

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        outputs = self._step(*inputs)
        actions, *others = outputs if isinstance(outputs, tuple) else (outputs,)
        actions = actions.squeeze(-1).long() if self.policy.spec.discrete else actions
        return (actions, *others) if others else actions


def check_destination(path: Path) -> None:
    """Raise UserError unless a policy can be exported to `path`, and nothing would be lost."""
    if path.exists():
        raise UserError(f"{path} already exists. Delete it, or choose another --out.")
    for module in ("onnx", "onnxscript", "onnxruntime") if path.suffix.lower() == ".onnx" else ():
        import_extra(module, "onnx", "Exporting to ONNX")


def export_folder(save: Callable[[Path], None], path: Path) -> None:
    """Let `save` write a folder, which appears whole or not at all."""
    with writing(path, "Choose another --out."), new_folder(path) as partial:
        save(partial)


def export_policy(policy: Policy, path: Path) -> dict[str, Any]:
    """Write the file, once it has been run and has given the policy's own answers. Returns its notes."""
    portable = policy.portable()
    module, examples = (
        _Exported(policy, portable).eval().requires_grad_(False),
        tuple(portable.inputs.values()),
    )
    notes = {
        "policy": policy.config.type,
        "inputs": {name: [None, *example.shape[1:]] for name, example in portable.inputs.items()},
        "outputs": list(portable.outputs),
        "spec": asdict(policy.spec),
        **portable.facts,
    }
    probe = tuple(_probe(example) for example in examples)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with new_file(path) as partial, torch.no_grad(), _quietly():
            shapes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in examples),)
            program = torch.export.export(module, examples, dynamic_shapes=shapes, strict=False)
            write = _write_onnx if path.suffix.lower() == ".onnx" else _write_program
            answers, expected = write(program, portable, json.dumps(notes), partial, probe), module(*probe)
            expected = list(expected) if isinstance(expected, tuple) else [expected]
            torch.testing.assert_close(answers, expected, atol=_TOLERANCE, rtol=_TOLERANCE)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {cause_of(error)}. Choose another --out.") from error
    except UserError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"The policy '{policy.config.type}' cannot be exported to {path.suffix} ({type(error).__name__}: "
            f"{cause}). --debug shows where. Try the other format, or act through dingen.load_policy."
        ) from error
    return notes


def _probe(example: Tensor) -> Tensor:
    """Return other values and another batch size than the trace has seen."""
    rows = example[:1].repeat_interleave(_CHECKED_ENVIRONMENTS, 0)
    return (
        torch.rand(rows.shape, generator=torch.Generator().manual_seed(0))
        if rows.is_floating_point()
        else rows
    )


def _write_program(
    program: Any, portable: Portable, notes: str, path: Path, probe: tuple[Tensor, ...]
) -> list[Tensor]:
    # torch 2.9 cannot run the tracer's own checks on *inputs. The shapes are still checked without them.
    program._guards_code = []
    with path.open("w+b") as file:
        torch.export.save(program, file, extra_files={NOTES: notes})
        file.seek(0)
        answers = torch.export.load(file).module()(*probe)
    return list(answers) if isinstance(answers, tuple) else [answers]


def _write_onnx(
    program: Any, portable: Portable, notes: str, path: Path, probe: tuple[Tensor, ...]
) -> list[Tensor]:
    import onnxruntime

    names = {"input_names": list(portable.inputs), "output_names": list(portable.outputs)}
    converted: Any = torch.onnx.export(program, dynamo=True, verbose=False, **names)  # type: ignore[arg-type]
    converted.model.metadata_props[NOTES] = notes
    path.write_bytes(converted.model_proto.SerializeToString())
    session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
    answers = session.run(
        None, {name: value.numpy() for name, value in zip(portable.inputs, probe, strict=True)}
    )
    return [torch.from_numpy(answer) for answer in answers]


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters remark on their own internals, which no user can act on."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
