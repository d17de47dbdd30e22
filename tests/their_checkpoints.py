"""Random models in the layouts of the paper's code and of RADD, and what those networks compute, in plain torch."""

import json
import math
import shutil

import numpy as np
import torch
import torch.nn.functional as F
import yaml
from safetensors.torch import save_file

WIDTH, HEADS, LAYERS, LENGTH, TIME = 32, 4, 2, 24, 12


def config_of(kind, tokens, **changes):
    model = {"name": "small_radd" if kind == "radd" else "small_did", "hidden_size": WIDTH, "n_heads": HEADS}
    model |= {"n_blocks": LAYERS, "length": LENGTH, "cond_dim": TIME, "dropout": 0.1}
    config = {"tokens": tokens, "gpt_dir": "gpt2-large", "model": model, "noise": {"type": "loglinear"}}
    if kind != "radd":
        config |= {"final_layer": "seqnorm" if kind == "fixed" else "csoftmax", "dummy_class": False}
    return config | changes


def random_state(kind, tokens, seed, is_tied=False):
    """In the order of their modules."""
    generator, state = torch.Generator().manual_seed(seed), {}
    is_timed, rows = kind == "variable", tokens + (kind == "radd")
    inner = int((3.5 if is_timed else 4) * WIDTH)

    def add(name, *shape, bias=True):
        state[f"{name}.weight"] = 0.25 * torch.randn(shape, generator=generator) + (len(shape) == 1)
        if bias:
            state[f"{name}.bias"] = 0.5 * torch.randn(shape[0], generator=generator)

    state["vocab_embed.embedding"] = 0.25 * torch.randn(rows, WIDTH, generator=generator)
    if is_timed:
        add("sigma_map.mlp.0", TIME, 256)
        add("sigma_map.mlp.2", TIME, TIME)
    state["rotary_emb.inv_freq"] = 1 / 10_000 ** (torch.arange(0, WIDTH // HEADS, 2) / (WIDTH // HEADS))
    for block in (f"blocks.{index}" for index in range(LAYERS)):
        add(f"{block}.norm1", WIDTH, bias=not is_timed)
        add(f"{block}.attn_qkv", 3 * WIDTH, WIDTH, bias=False)
        add(f"{block}.attn_out", WIDTH, WIDTH, bias=False)
        add(f"{block}.norm2", WIDTH, bias=not is_timed)
        add(f"{block}.mlp.0", inner, WIDTH)
        add(f"{block}.mlp.2", WIDTH, inner)
        if is_timed:
            add(f"{block}.adaLN_modulation", 6 * WIDTH, TIME)
    add("output_layer.norm_final", WIDTH, bias=not is_timed)
    add("output_layer.linear", rows, WIDTH)
    if kind != "radd":
        add("output_layer.linear2", 1, WIDTH)
    if is_timed:
        add("output_layer.adaLN_modulation", 2 * WIDTH, TIME)
    return state | ({"output_layer.linear.weight": state["vocab_embed.embedding"]} if is_tied else {})


def save_run(folder, config, raw, ema, tokenizer):
    """As their training leaves a run, with the NumPy number that their schedule puts in the optimizer's state."""
    for name in (".hydra", "checkpoints-meta"):
        (folder / name).mkdir(parents=True)
    (folder / ".hydra/config.yaml").write_text(yaml.safe_dump(config))
    shadows = list({id(value): value for name, value in ema.items() if "inv_freq" not in name}.values())
    optimizer = {"state": {}, "param_groups": [{"lr": 3e-4 * np.minimum(0.5, 1.0)}]}
    content = {"optimizer": optimizer, "model": raw, "ema": {"decay": 0.9999, "shadow_params": shadows}, "step": 70}
    torch.save(content, folder / "checkpoints-meta/checkpoint.pth")
    shutil.copy(tokenizer / "tokenizer.json", folder)
    return folder


def save_for_the_hub(folder, config, state, tokenizer):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(state, folder / "model.safetensors")
    shutil.copy(tokenizer / "tokenizer.json", folder)
    return folder


def outputs_of(kind, state, tokens, noise):
    """For one sequence: each row's log-probabilities, and for DID its log rate."""
    state = {name: value.double() for name, value in state.items()}
    is_timed, count = kind == "variable", len(tokens)

    def linear(name, x):
        return F.linear(x, state[f"{name}.weight"], state.get(f"{name}.bias"))

    def norm(name, x, shift=0, scale=0):
        return F.layer_norm(x, (WIDTH,), state[f"{name}.weight"], state.get(f"{name}.bias")) * (1 + scale) + shift

    def rotated(x):
        angles = (torch.arange(count)[:, None] * state["rotary_emb.inv_freq"]).repeat(1, 2)
        first, second = x.chunk(2, -1)
        return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

    if is_timed:
        angles = -math.log1p(-noise) * torch.exp(-math.log(10_000) * torch.arange(128).double() / 128)
        time = F.silu(
            linear("sigma_map.mlp.2", F.silu(linear("sigma_map.mlp.0", torch.cat([angles.cos(), angles.sin()]))))
        )
    x = state["vocab_embed.embedding"][tokens]
    for block in (f"blocks.{index}" for index in range(LAYERS)):
        ada = linear(f"{block}.adaLN_modulation", time).chunk(6) if is_timed else (0, 0, 1) * 2
        q, k, v = (
            linear(f"{block}.attn_qkv", norm(f"{block}.norm1", x, *ada[:2]))
            .view(count, 3, HEADS, -1)
            .permute(1, 2, 0, 3)
        )
        mixed = F.scaled_dot_product_attention(rotated(q), rotated(k), v).transpose(0, 1).flatten(1)
        x = x + ada[2] * linear(f"{block}.attn_out", mixed)
        inner = F.gelu(linear(f"{block}.mlp.0", norm(f"{block}.norm2", x, *ada[3:5])), approximate="tanh")
        x = x + ada[5] * linear(f"{block}.mlp.2", inner)
    x = norm(
        "output_layer.norm_final", x, *(linear("output_layer.adaLN_modulation", time).chunk(2) if is_timed else ())
    )
    logits = linear("output_layer.linear", x)
    if kind == "radd":
        return logits[:, :-1].log_softmax(-1), None
    rate = linear("output_layer.linear2", x)[:, 0]
    log_rate = rate.clamp(max=math.log(LENGTH)) if is_timed else rate.log_softmax(0) + math.log(LENGTH - count)
    return logits.log_softmax(-1), log_rate
