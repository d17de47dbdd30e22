"""What `did prepare --tokenizer` can name: a tokenizer, or the prepared data, run or export that holds one."""

from pathlib import Path

from did_megatron.checkpoints.store import checkpoint_meant_by
from did_megatron.checkpoints.weights import ExportInfo, find_weights
from did_megatron.console import say
from did_megatron.data_pipeline.chat import DEFAULT_TEMPLATE, ChatFormat
from did_megatron.data_pipeline.chat_templates import chat_template_of, file_beside
from did_megatron.data_pipeline.dataset import Dataset
from did_megatron.data_pipeline.locations import is_url
from did_megatron.data_pipeline.remote import Access
from did_megatron.data_pipeline.shards import Manifest
from did_megatron.data_pipeline.tokenizer import FILE, Tokenizer
from did_megatron.errors import InputError


def find_tokenizer(name: str, for_chat: bool) -> Tokenizer:
    tokenizer = _stored_tokenizer(name) or _outside_tokenizer(name, for_chat)
    if for_chat:
        whose = "the tokenizer's own" if tokenizer.info.chat_template else "the default"
        say(f"reading conversations, with {whose} chat template")
        tokenizer = tokenizer.with_chat_template(tokenizer.info.chat_template or DEFAULT_TEMPLATE)
        ChatFormat(tokenizer)  # so that a broken template is refused before any work is queued
    return tokenizer


def _stored_tokenizer(name: str) -> Tokenizer | None:
    folder = Path(name).expanduser()
    if name == "bytes":
        return Tokenizer.named(name)
    if is_url(name) or (folder / Manifest.FILE).is_file():
        return Dataset(name, Access(cache_gib=0, say=say)).tokenizer
    if not folder.is_dir() or ((folder / FILE).is_file() and not checkpoint_meant_by(folder)):
        return None
    try:
        weights = find_weights(folder)
    except InputError as error:
        raise InputError(
            f"--tokenizer {name} has no {FILE} (save_pretrained in transformers writes one), and {error}"
        ) from None
    return Tokenizer.stored_in(weights.folder, weights.tokenizer)


def _outside_tokenizer(name: str, needs_template: bool) -> Tokenizer:
    """A tokenizer.json with the chat template beside it or, beside an export's, the tokenizer that it was made from."""
    tokenizer = Tokenizer.named(name)
    try:
        config = file_beside(name, ExportInfo.FILE)
        if config and ExportInfo.FORMAT.encode() in config.read_bytes():
            info = ExportInfo.read(config.parent).tokenizer
            return Tokenizer.stored_in(((info.file and file_beside(name, info.file.name)) or config).parent, info)
        return tokenizer.with_chat_template(chat_template_of(name))
    except InputError as error:
        if needs_template:
            raise
        say(f"warning: no chat template is stored with this data, as {error}")
        return tokenizer
