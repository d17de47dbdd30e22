"""Parses the location of data: a folder or a URL, or several with weights, as in `0.7:web,0.3:books`."""

import re
from fractions import Fraction
from pathlib import Path

from did_megatron.errors import InputError

_WEIGHT = r"\s*(-?(?:\d{1,18}\.?\d{0,18}|\.\d{1,18})(?:e-?\d\d?)?):"


def is_url(location: str) -> bool:
    return bool(re.match(r"[a-z][a-z0-9+]*://", location))


def parse_mix(text: str) -> list[tuple[Fraction, str]]:
    """Each source's share of the tokens, and its location."""
    mix = [(Fraction(weight or 1), location) for weight, location in _split(text)]
    for weight, location in mix:
        if weight <= 0 or not location:
            raise InputError("each source of a mix needs a weight above 0 and a folder, as in 0.7:web,0.3:books")
        if is_url(location) and re.search(r"://[^/]*@|\?", location):
            raise InputError(
                "a URL of data is saved in logs and checkpoints, so it may hold no login or query: "
                "leave credentials to the store's own settings, or to ~/.netrc"
            )
    total = sum(weight for weight, _ in mix)
    return [(weight / total, location) for weight, location in mix]


def absolute_mix(text: str) -> str:
    """The mix with its folders made absolute, so that it names the same data from any working folder."""
    return ",".join(
        (weight and f"{weight}:") + (location if is_url(location) else str(Path(location).expanduser().absolute()))
        for weight, location in _split(text)
    )


def _split(text: str) -> list[tuple[str, str]]:
    """Splits a mix into weights and locations. Text with no leading weight is one location, even with commas."""
    if not re.match(_WEIGHT, text):
        return [("", text)]
    _, *words = re.split(f"(?:^|,){_WEIGHT}", text)
    return [(weight, location.strip()) for weight, location in zip(words[::2], words[1::2], strict=True)]
