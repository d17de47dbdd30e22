"""Reads a tokenizer's files with transformers, for its ids, BOS, separator, chat template and stop tokens."""

import codecs
import contextlib
import json
import tempfile
from pathlib import Path
from typing import Any

from did_megatron.data_pipeline.tokenizer import FILE, Tokenizer
from did_megatron.errors import InputError, first_line

TEMPLATE_FILE = "chat_template.jinja"
CONFIG_FILE = "tokenizer_config.json"
GENERATION_FILE = "generation_config.json"
_MODEL_FILE = "config.json"
_TOKENIZER_CONFIGS = (CONFIG_FILE, TEMPLATE_FILE, "special_tokens_map.json", "added_tokens.json")
_READ = [*_TOKENIZER_CONFIGS, GENERATION_FILE, _MODEL_FILE, FILE, f"data_{FILE}", "vocab.*", "merges.txt"]


def resolve_tokenizer(name: str, folder: Path | None = None) -> Tokenizer:
    """The tokenizer of a folder, of a tokenizer.json with the files beside it, or of `OWNER/NAME[@REVISION]`."""
    folder = folder or tokenizer_folder(name)
    path = Path(name).expanduser()
    file = path if path.is_file() else folder / FILE
    others = (*_TOKENIZER_CONFIGS, _MODEL_FILE) if file.name == FILE else _TOKENIZER_CONFIGS
    if file.is_file() and not any((folder / other).exists() for other in others):
        return Tokenizer.of(file.read_bytes(), name)
    if not file.is_file() and not any(folder.glob("vocab.*")):  # transformers would make an empty vocabulary
        raise InputError(f"{file} is missing: save_pretrained in transformers writes one")
    try:
        auto = _auto_tokenizer(name, folder, file)
        stops = _stops_in(folder)
    except Exception as error:  # its errors share no base class
        raise InputError(f"transformers cannot read the tokenizer of {name}: {first_line(error)}") from None
    if not auto.is_fast:
        raise InputError(f"{name} has a {type(auto).__name__}, which cannot be saved as a {FILE}")
    bos = _first(auto.bos_token_id, auto.cls_token_id)
    added_stops = (token for token in stops if token in auto.added_tokens_decoder)
    separator = _first(auto.eos_token_id, auto.sep_token_id, *added_stops)
    tokenizer = Tokenizer.of(auto.backend_tokenizer.to_str().encode(), name, bos, separator)
    return tokenizer.with_info(
        chat_template=_template_of(auto),
        pad=auto.pad_token_id,
        stops=tuple(token for token in stops if token != tokenizer.info.separator),
    )


def tokenizer_folder(name: str) -> Path:
    """The folder that holds a tokenizer's files. For a name on the Hub, they are downloaded."""
    if (path := Path(name).expanduser()).exists():
        return path if path.is_dir() else path.parent

    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils import disable_progress_bars

    from did_megatron.data_pipeline.hub import every_request_answered

    repo, _, revision = name.partition("@")
    with disable_progress_bars(), contextlib.ExitStack() as stack:
        try:
            if not all(try_to_load_from_cache(repo, file, revision=revision or None) for file in (FILE, CONFIG_FILE)):
                stack.enter_context(every_request_answered())  # only a cached tokenizer may be used in an outage
            return Path(snapshot_download(repo, revision=revision or None, allow_patterns=_READ, max_workers=1))
        except Exception as error:  # the client's errors share no base class
            raise InputError(f"{name} is no tokenizer here, and the Hub gave none: {first_line(error)}") from None


def _auto_tokenizer(name: str, folder: Path, definition: Path) -> Any:
    from transformers import AutoTokenizer

    options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
    if not Path(name).expanduser().exists() and (folder / _MODEL_FILE).is_file():
        repo, _, revision = name.partition("@")  # transformers corrects some tokenizers by their Hub names
        return AutoTokenizer.from_pretrained(repo, revision=revision or None, **options)
    # transformers reads copies, since it needs the name tokenizer.json and refuses a byte-order mark.
    files = {path.name: path for pattern in _READ for path in folder.glob(pattern)} | {FILE: definition}
    with tempfile.TemporaryDirectory() as copies:
        for file, path in files.items():
            if path.is_file():
                Path(copies, file).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
        return AutoTokenizer.from_pretrained(copies, **options)


def _stops_in(folder: Path) -> list[int]:
    """The ids at which transformers' `generate` ends a text."""
    configs = [folder / file for file in (GENERATION_FILE, _MODEL_FILE) if (folder / file).is_file()]
    ends = json.loads(configs[0].read_bytes()).get("eos_token_id") if configs else None
    return [] if ends is None else list(map(int, ends if isinstance(ends, list) else [ends]))


def _template_of(auto: Any) -> str | None:
    """The chat template, preceded by statements that define the special tokens which it uses."""
    template = auto.chat_template
    if isinstance(template, dict):
        template = template.get("default")
    if not template:
        return None
    tokens = {"bos_token": ""} | auto.special_tokens_map
    used = {key: json.dumps(text, ensure_ascii=False) for key, text in tokens.items() if key in template}
    return "".join(f"{{% set {key} = {text} +%}}" for key, text in used.items()) + template


def _first(*ids: int | None) -> int | None:
    return next((token for token in ids if token is not None), None)
