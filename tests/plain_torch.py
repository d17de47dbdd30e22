"""The model and its loss written out densely, one sequence at a time, from a dictionary of weights."""

import math

import torch
import torch.nn.functional as F

from exact import ratios_by_full_table, segments


def log_scores(weights, recipe, vocab_size, y, roles, deleted):
    """log s, as [open gaps, vocabulary]. A role is 0 for a free token, 1 for a pinned one, 2 if its gap is closed."""
    model, timed = recipe.model, recipe.data.mode == "variable"
    size, n = model.width // model.heads, len(y)

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(name, x):
        if model.style == "gpt":
            x = x - x.mean(-1, keepdim=True)
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weights[f"{name}.weight"] + weights.get(
            f"{name}.bias", 0
        )

    def modulated(prefix, x):
        x = norm(f"{prefix}norm", x)
        if not timed:
            return x, 1
        shift, scale, *gate = linear(f"{prefix}modulation", time).split(model.width)
        return x * (1 + scale) + shift, gate[0] if gate else None

    def rotary(x):
        angles = torch.outer(torch.arange(n), 10000 ** -(torch.arange(0, size, 2).double() / size))
        turned = torch.complex(x[..., : size // 2], x[..., size // 2 :]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], -1)

    if timed:
        angles = -math.log(max(1 - deleted, 0.001)) * 10000 ** -(torch.arange(128).double() / 128)
        time = F.silu(linear("time.second", F.silu(linear("time.first", torch.cat([angles.cos(), angles.sin()])))))
    flags = torch.tensor([[role > 0 and place > 0, role == 2] for place, role in enumerate(roles)]).double()
    x = weights["embedding.weight"][y] + linear("pins", flags)
    for layer in range(model.layers):
        prefix = f"block.layers.{layer}.attention."
        h, gate = modulated(prefix, x)
        q, k, v = linear(f"{prefix}branch.qkv", h).view(n, model.heads, 3, size).permute(2, 1, 0, 3)
        mixed = (rotary(q) @ rotary(k).mT / math.sqrt(size)).softmax(-1) @ v
        x = x + gate * linear(f"{prefix}branch.out", mixed.transpose(0, 1).reshape(n, -1))

        prefix = f"block.layers.{layer}.mlp."
        h, gate = modulated(prefix, x)
        up = linear(f"{prefix}branch.up", h)
        inner = F.gelu(up) if model.style == "gpt" else F.silu(linear(f"{prefix}branch.gate", h)) * up
        x = x + gate * linear(f"{prefix}branch.out", inner)

    h = modulated("", x)[0][torch.tensor(roles) != 2]
    logit = linear("rate_head", h)
    log_rate = logit + math.log(deleted) if timed else logit.log_softmax(0) + math.log(recipe.data.seq_len - n)
    return log_rate + linear("token_head", h)[:, :vocab_size].log_softmax(-1)


def loss_and_bound(weights, recipe, vocab_size, corrupted):
    """Both in nats, summed over the batch, for the log-linear schedule. `weights` are float64."""
    loss = bound = 0
    for index, t in enumerate(corrupted.t.tolist()):
        x, y = corrupted.clean[index].tolist(), corrupted.noisy[index].tolist()
        if recipe.data.mode == "fixed" and x == y:
            continue
        roles = corrupted.noisy.roles_of(index).tolist()
        rows = []
        for whole, kept in zip(segments(x, corrupted.clean.roles_of(index)), segments(y, roles), strict=True):
            rows.append(torch.zeros(len(kept), vocab_size, dtype=torch.float64))
            for place, ratio in ratios_by_full_table(whole, kept).items():
                rows[-1][place] = ratio
        target, log_s = torch.cat(rows)[torch.tensor(roles) != 2], log_scores(weights, recipe, vocab_size, y, roles, t)
        terms = torch.xlogy(target, target) - target * log_s
        if recipe.data.mode == "variable":
            terms = terms + log_s.exp() - target
        bound = bound + terms.sum() / t
        loss = loss + terms.sum() / (t if recipe.objective.weighting == "bound" else 1)
    return loss, bound


def float64_weights(network):
    return {name: p.detach().cpu().double().clone().requires_grad_() for name, p in network.named_parameters()}
