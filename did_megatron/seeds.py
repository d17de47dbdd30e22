"""Every random draw of a run comes from a generator keyed by the seed and the draw's purpose."""

import hashlib


def derive_seed(seed: int, *keys: int | str) -> int:
    digest = hashlib.sha256("/".join(map(str, (seed, *keys))).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1
