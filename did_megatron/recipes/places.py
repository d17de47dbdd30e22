"""Keys that name a folder or a URL."""

import re

from did_megatron.errors import InputError


def looks_like_url(place: str) -> bool:
    return bool(re.match(r"\w[\w+.:-]*:/", place))  # a Path has already merged a URL's two slashes


def check_local(key: str, place: str | None) -> None:
    """Refuses a URL, which would pass for a relative path whose first folder is named `s3:` or the like."""
    if place and looks_like_url(place):
        raise InputError(f"{key} must be a local folder, and not a URL: mount the store, or copy to and from it")


def check_no_login(key: str, place: str | None) -> None:
    """Refuses a URL that may hold a secret, without repeating it."""
    if place and re.search(r"://.*(:.*@|\?)|https?://[^/]*@", place, re.DOTALL):
        raise InputError(
            f"{key} is printed and saved, so its URL may hold no login or query: "
            "leave credentials to the store's own settings, such as $AWS_SECRET_ACCESS_KEY"
        )
