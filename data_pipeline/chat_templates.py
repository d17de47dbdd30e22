"""Finds the chat template that transformers saves beside a tokenizer."""

import json
from pathlib import Path
from typing import Any

from did_megatron.errors import InputError, OutageError, first_line

TEMPLATE_FILE, CONFIG_FILE = "chat_template.jinja", "tokenizer_config.json"
_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


def chat_template_of(name: str) -> str | None:
    """The template beside a tokenizer.json, in a folder or on the Hub. It sets the special tokens that it uses."""
    config, file = (file_beside(name, file) for file in (CONFIG_FILE, TEMPLATE_FILE))
    try:
        settings: Any = json.loads(config.read_bytes()) if config else {}
        template = file.read_text(encoding="utf-8-sig") if file else settings.get("chat_template")
        if isinstance(template, list):
            template = {one["name"]: one["template"] for one in template}.get("default")
        if not template:
            return None
        tokens = {key: settings[key] for key in _TOKENS if key in template and settings.get(key)}
        spelled = {key: token["content"] if isinstance(token, dict) else token for key, token in tokens.items()}
        lines = (f"{{% set {key} = {json.dumps(text, ensure_ascii=False)} +%}}" for key, text in spelled.items())
        return "".join(lines) + template
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise InputError(f"the {CONFIG_FILE} or {TEMPLATE_FILE} of {name} is damaged: {first_line(error)}") from None


def file_beside(name: str, file: str) -> Path | None:
    """A file in the folder or the Hub repository that a tokenizer's name means, if there is one."""
    if (path := Path(name).expanduser()).exists():
        path = (path if path.is_dir() else path.parent) / file
        return path if path.is_file() else None

    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import HfHubHTTPError

    repo, _, revision = name.partition("@")
    if cached := try_to_load_from_cache(repo, file, revision=revision or None):
        return Path(cached) if isinstance(cached, str) else None  # the cache also remembers what does not exist
    try:
        return Path(hf_hub_download(repo, file, revision=revision or None))
    except Exception as error:  # the client's errors share no base class
        # A mirror's 404 lacks the Hub's own header, and the client then reports it as the cause of another error.
        if any(isinstance(one, HfHubHTTPError) and one.response.status_code == 404 for one in (error, error.__cause__)):
            return None
        raise OutageError(f"the Hub did not say whether {name} has a {file}: {first_line(error)}") from None
