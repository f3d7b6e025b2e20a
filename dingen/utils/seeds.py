"""Independent random streams from one seed."""

import hashlib


def derive_seed(seed: int, *labels: str | int) -> int:
    """Return a 63-bit seed that depends on `seed` and `labels` alone.

    Whatever draws from such a seed gives the same numbers however the work is ordered, batched
    or resumed, and leaves no generator state to save.
    """
    text = "/".join(str(part) for part in (seed, *labels))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big") >> 1
