"""Loading networks from transformers, and holding those that are never trained."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Annotated, Any, NamedTuple, Self

import torch
from pydantic import AfterValidator, Field
from torch import Tensor, nn

from dingen.config.base import absolute_path
from dingen.errors import UserError
from dingen.utils.extras import import_extra

_PROBED_WEIGHTS = 64


def _name_or_folder(name: str) -> str:
    return absolute_path(name) if os.path.isdir(os.path.expanduser(name)) else name


HubName = Annotated[str, Field(min_length=1), AfterValidator(_name_or_folder)]


class Pretrained(NamedTuple):
    """Where a model comes from. Code that comes with one is never run."""

    name: str
    key: str
    """The config key that names it."""
    role: str
    """What it should be, as in "language model"."""
    extra: str = "images"
    revision: str | None = None
    subfolder: str = ""

    @property
    def refusal(self) -> str:
        """What to say of a checkpoint that was trained with another."""
        return (
            f"{self.name} is not the model that the checkpoint was trained from. Set {self.key}, and any "
            "revision, to that one."
        )

    @contextmanager
    def loading(self) -> Iterator[Any]:
        """Yield transformers, kept quiet, and turn a failure into one message."""
        transformers = import_extra("transformers", self.extra, f"The {self.role}")
        try:
            with quiet(transformers):
                yield transformers
        except Exception as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise UserError(
                f"Cannot load the {self.role} '{self.name}': {cause:.300}. Set {self.key} to the hub name or "
                "the folder of one. A gated one needs `hf auth login` first."
            ) from error

    def file(self, *names: str) -> str | None:
        """Return the local path of the first of these files that it has."""
        with self.loading() as transformers:
            for name in names:
                # If the whole model is out of reach, loading its weights says so.
                with suppress(OSError):
                    options = {"revision": self.revision, "subfolder": self.subfolder}
                    if path := transformers.utils.cached_file(self.name, name, **options):
                        return path
        return None

    def network(
        self, class_name: str, dtype: str = "float32", unused: tuple[str, ...] = (), adapters: bool = True
    ) -> Any:
        """Return the model as that class of transformers. Weights that begin with `unused` may be absent."""
        # transformers has no switch against attaching adapters, so it is sent to look where there are none.
        options = self._options() | ({} if adapters else {"adapter_kwargs": {"subfolder": "no adapters"}})
        with self.loading() as transformers:
            model, report = getattr(transformers, class_name).from_pretrained(
                self.name, dtype=getattr(torch, dtype), output_loading_info=True, **options
            )
            if missing := [key for key in report["missing_keys"] if not key.startswith(unused)]:
                raise ValueError(f"It lacks weights such as {min(missing)}")
        return model.eval()

    def tokenizer(self) -> Any:
        """Return its tokenizer."""
        with self.loading() as transformers:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, **self._options())
            if not tokenizer("a", add_special_tokens=False)["input_ids"]:
                raise ValueError("It has no tokenizer")
        return tokenizer

    def image_settings(self) -> dict[str, Any]:
        """Return how it wants images prepared. Its image processor itself would need torchvision."""
        with self.loading() as transformers:
            return transformers.ImageProcessingMixin.get_image_processor_dict(self.name, **self._options())[0]

    def _options(self) -> dict[str, Any]:
        return {"revision": self.revision, "subfolder": self.subfolder, "trust_remote_code": False}


@contextmanager
def quiet(transformers: Any) -> Iterator[None]:
    """Keep transformers from printing bars and tables of its own between a run's lines."""
    logs = transformers.utils.logging
    had_bars, verbosity = logs.is_progress_bar_enabled(), logs.get_verbosity()
    logs.disable_progress_bar()
    logs.set_verbosity_error()
    try:
        yield
    finally:
        logs.set_verbosity(verbosity)
        if had_bars:
            logs.enable_progress_bar()


class Probe(nn.Module):
    """A few values of weights that a checkpoint leaves out. Loading it is refused if they have changed."""

    values: Tensor

    def __init__(self, weights: Iterable[Tensor], refusal: str) -> None:
        super().__init__()
        rows = [weight.detach().flatten() for weight in weights]
        samples = [row[:: max(len(row) // _PROBED_WEIGHTS, 1)].float() for row in rows]
        self.register_buffer("values", torch.cat([torch.zeros(0), *samples]))
        self._refusal = refusal

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *others: Any) -> None:
        if not torch.allclose(state_dict[f"{prefix}values"].to(self.values), self.values, 0.01, 1e-4):
            raise UserError(self._refusal)


class Frozen(nn.Module):
    """Holds a network that stays in eval mode, gets no gradient, and is in no optimiser or checkpoint."""

    def __init__(self, network: Any, source: Pretrained) -> None:
        super().__init__()
        # In a tuple it is no submodule.
        self._held = (network.requires_grad_(False).eval(),)
        self.probe = Probe(network.parameters(), source.refusal)

    @property
    def network(self) -> Any:
        """The model from transformers."""
        return self._held[0]

    @cached_property
    def digest(self) -> str:
        """Changes with any weight or setting of the network."""
        digest = hashlib.sha256(self.network.config.to_json_string().encode())
        for weights in self.network.state_dict().values():
            digest.update(weights.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.network._apply(fn)
        return super()._apply(fn, recurse)
