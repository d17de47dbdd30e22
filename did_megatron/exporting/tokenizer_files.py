"""The files from which `AutoTokenizer` gives a model's ids, its BOS and its chat template."""

import json
from pathlib import Path

from tokenizers.processors import TemplateProcessing

from did_megatron.checkpoints.huggingface.tokenizer import CONFIG_FILE, TEMPLATE_FILE
from did_megatron.data_pipeline.chat import DEFAULT_TEMPLATE
from did_megatron.data_pipeline.files import StoredFile
from did_megatron.data_pipeline.tokenizer import FILE, Tokenizer, TokenizerInfo
from did_megatron.exporting.model_card import shareable

_ORIGINAL = "data_tokenizer.json"  # byte for byte the data's, which the config's checksum covers


def write_tokenizer_files(tokenizer: Tokenizer, seq_len: int, adds_bos: bool, folder: Path) -> TokenizerInfo:
    """Also stores the tokenizer as we read it, and returns its entry for the config."""
    tokenizer.store_in(folder)
    original = tokenizer.info.file and StoredFile.of((folder / FILE).rename(folder / _ORIGINAL))
    backend, info = tokenizer.standalone_backend(), tokenizer.info
    bos, separator = map(backend.id_to_token, (info.bos, info.separator))
    backend.post_processor = TemplateProcessing(
        single=[bos, "$A"] if adds_bos else ["$A"], special_tokens=[(bos, info.bos)]
    )
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": bos,
        "eos_token": separator,
        "pad_token": separator,
        "padding_side": "left",
        "model_max_length": seq_len,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    files = {
        FILE: backend.to_str(),
        CONFIG_FILE: json.dumps(config, indent=1) + "\n",
        TEMPLATE_FILE: info.chat_template or DEFAULT_TEMPLATE,
    }
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    return info.model_copy(update={"name": shareable(info.name), "file": original})
