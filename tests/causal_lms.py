"""Small random models of each family, made and saved by transformers."""

import functools

import tokenizers
import torch

from did_megatron.core.batch import ModelInput, Packing
from did_megatron.launchers.demo_text import sentences
from helpers import CPU, UNSET

IDS = 301
# As settings, they leave the shape to `run.init_from`.
NO_SHAPE = dict.fromkeys(("model.layers", "model.width", "model.heads"), UNSET)
_LLAMA = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 46, "num_attention_heads": 4}
_LLAMA |= {"num_key_value_heads": 2, "max_position_embeddings": 64}
_LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
CONFIGS = {
    "gpt2": {"n_layer": 2, "n_embd": 32, "n_head": 4, "n_positions": 64, "layer_norm_epsilon": 1e-3},
    "llama": _LLAMA
    | {"attention_bias": True, "rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **_LLAMA_3}},
    "mistral": _LLAMA | {"sliding_window": 48, "head_dim": 6, "rms_norm_eps": 1e-3},
    "qwen2": _LLAMA | {"tie_word_embeddings": True, "vocab_size": IDS + 19},
    "qwen3": _LLAMA | {"head_dim": 12, "tie_word_embeddings": True},
}


@functools.cache
def _definition(specials):
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(sentences()[:40], IDS, special_tokens=list(specials), show_progress=False)
    return backend.to_str()


def save_model(folder, family, specials=("<|endoftext|>",), saving=None, **changes):
    """Returns transformers' model, in which no weight is zero or one. Id 0 is the first special token."""
    import transformers

    torch.manual_seed(0)
    fields = {"vocab_size": IDS, "bos_token_id": 0, "eos_token_id": 0} | CONFIGS[family] | changes
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **fields)).eval()
    for weight in model.requires_grad_(False).parameters():
        weight.add_(0.1 * torch.randn_like(weight))
    model.save_pretrained(folder, **saving or {})
    (folder / "tokenizer.json").write_text(_definition(specials))
    return model


def their_log_probs(model, tokens, ids=IDS):
    with torch.no_grad():
        return model(torch.as_tensor(tokens)[None]).logits[0, :, :ids].log_softmax(-1)


def our_log_probs(network, sequences, noise=0.4):
    """Of several sequences in one pack, whose first tokens are pinned."""
    tokens, packing = torch.cat(sequences), Packing.of(torch.tensor(list(map(len, sequences))), CPU)
    with torch.no_grad():
        hidden, _ = network(
            ModelInput(tokens, (packing.position < 3).long(), packing, torch.full([len(sequences)], noise))
        )
        return network.token_logits(hidden).log_softmax(-1)


def random_sequences(lengths=(40, 1, 17), ids=IDS):
    return [torch.randint(0, ids, [length], generator=torch.Generator().manual_seed(length)) for length in lengths]
