"""Keys that name a place on a file system."""

import re

from did_megatron.errors import InputError


def looks_like_url(place: str) -> bool:
    return bool(re.match(r"\w[\w+.:-]*:/", place))  # a Path has already merged a URL's two slashes


def check_local(key: str, place: str | None) -> None:
    """Refuses a URL, which would pass for a relative path whose first folder is named `s3:` or the like."""
    if place and looks_like_url(place):
        raise InputError(f"{key} must be a local folder, and not a URL: mount the store, or copy to and from it")
