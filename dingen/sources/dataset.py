"""The `dataset` source: batches of data that is already there."""

import copy

import torch

from dingen.data.training import TrainingData
from dingen.data.windows import Batch, Sampler
from dingen.envs.camera_rows import CameraRows
from dingen.policies.base import Policy
from dingen.registry import COLLECTOR_REGISTRY
from dingen.sources.base import Source

# The rest is for weights, activations and evaluation.
_DATA_SHARE_OF_FREE_MEMORY = 0.5


@COLLECTOR_REGISTRY.register("dataset")
class DatasetSource(Source):
    """Draws from the task's training data. A batch depends only on the seed and the iteration."""

    is_online, reads_logs = False, True

    def next_batch(self, done: int) -> Batch:
        """Draw a batch."""
        return self.logged(self.policy.config.learn.batch_size)


def can_draw_ahead(source: Source) -> bool:
    """Tell whether its batches are known not to depend on the updates before them, nor on each other."""
    return type(source) is DatasetSource and getattr(source.logged, "__module__", "").startswith("dingen.")


def data_fits(on_device: bool | str, size: int, device: torch.device) -> bool:
    """Tell whether a dataset of `size` bytes is kept on the device, given `pipeline.data_on_device`."""
    if device.type == "cuda" and on_device == "auto":
        return size <= _DATA_SHARE_OF_FREE_MEMORY * torch.cuda.mem_get_info(device)[0]
    return bool(on_device) or device.type != "cuda"


def placed_sampler(policy: Policy, data: TrainingData, on_device: bool | str) -> Sampler:
    """Return the policy's sampler, with the data on its device if that has room."""
    # Prompts are often the training episodes again, and so may be there twice.
    columns = [
        c for store in (data.episodes, data.demonstrations) for c in (store.observations, store.actions)
    ]
    # Images stay on the host in any case.
    size = sum((column.vectors if isinstance(column, CameraRows) else column).nbytes for column in columns)
    return policy.sampler(data) if data_fits(on_device, size, policy.device) else _sent_ahead(policy, data)


def _sent_ahead(policy: Policy, data: TrainingData) -> Sampler:
    """Draw on the CPU, and copy from pinned memory on a second stream while the GPU is at the step before."""
    # A sampler works where its policy is, so a copy on the CPU makes one that leaves the data there.
    sample, device = copy.deepcopy(policy).cpu().sampler(data), policy.device
    copying = torch.cuda.Stream(device)

    def send(size: int) -> Batch:
        with torch.cuda.stream(copying):
            batch = {
                key: rows.pin_memory().to(device, non_blocking=True) for key, rows in sample(size).items()
            }
        computing = torch.cuda.current_stream(device)
        computing.wait_stream(copying)
        for rows in batch.values():
            rows.record_stream(computing)
        return batch

    return send
