"""The model and its loss written out densely, one sequence at a time, from a dictionary of weights."""

import math

import torch
import torch.nn.functional as F

from exact import ratios_by_full_table, segments


def last_hidden(weights, recipe, y, roles, deleted=None, show=lambda name, values: None):
    """A role is 0 for a free token, 1 for a pinned one, 2 if its gap is closed. `show` sees what lies on the way."""
    model, timed = recipe.model, recipe.data.mode == "variable" and recipe.objective.name == "did"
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

    def with_neighbours(prefix, x):
        if not model.short_conv:
            return x
        left, right = weights[f"{prefix}branch.conv.weight"]
        kernel = torch.stack([left, torch.ones_like(left), right], 1)[:, None]
        return F.conv1d(x.T, kernel, padding=1, groups=model.width).T

    def rotary(x):
        angles = torch.outer(torch.arange(n), 10000 ** -(torch.arange(0, size, 2).double() / size))
        turned = torch.complex(x[..., : size // 2], x[..., size // 2 :]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], -1)

    if timed:
        angles = -math.log(max(1 - deleted, 0.001)) * 10000 ** -(torch.arange(128).double() / 128)
        time = F.silu(linear("time.second", F.silu(linear("time.first", torch.cat([angles.cos(), angles.sin()])))))
    flags = torch.tensor([[role > 0 and place > 0, role == 2] for place, role in enumerate(roles)]).double()
    x = weights["embedding.weight"][y] + linear("pins", flags)
    show("activation_rms/embedding", x)
    for layer in range(model.layers):
        prefix = f"block.layers.{layer}.attention."
        h, gate = modulated(prefix, x)
        h = with_neighbours(prefix, h)
        q, k, v = linear(f"{prefix}branch.qkv", h).view(n, model.heads, 3, size).permute(2, 1, 0, 3)
        show(f"attention_logit/layer-{layer}", logits := rotary(q) @ rotary(k).mT / math.sqrt(size))
        mixed = logits.softmax(-1) @ v
        x = x + gate * linear(f"{prefix}branch.out", mixed.transpose(0, 1).reshape(n, -1))

        prefix = f"block.layers.{layer}.mlp."
        h, gate = modulated(prefix, x)
        h = with_neighbours(prefix, h)
        up = linear(f"{prefix}branch.up", h)
        inner = F.gelu(up) if model.style == "gpt" else F.silu(linear(f"{prefix}branch.gate", h)) * up
        x = x + gate * linear(f"{prefix}branch.out", inner)
        show(f"activation_rms/layer-{layer}", x)

    show("activation_rms/head", x := modulated("", x)[0])
    return x


def log_tokens(weights, vocab_size, h):
    return (h @ weights["token_head.weight"][:vocab_size].T).log_softmax(-1)


def log_scores(weights, recipe, vocab_size, y, roles, deleted):
    """log s, as [open gaps, vocabulary]."""
    h = last_hidden(weights, recipe, y, roles, deleted)[torch.tensor(roles) != 2]
    logit = h @ weights["rate_head.weight"].T
    if recipe.data.mode == "variable":
        return logit + weights["rate_head.bias"] + math.log(deleted) + log_tokens(weights, vocab_size, h)
    return logit.log_softmax(0) + math.log(recipe.data.seq_len - len(y)) + log_tokens(weights, vocab_size, h)


def weight_of(recipe, t):
    return {"bound": 1 / t, "soft": 1 / (t + 0.2), "simple": 1}[recipe.objective.weighting]


def masked_loss_and_bound(weights, recipe, vocab_size, corrupted):
    loss = bound = 0
    for index, t in enumerate(corrupted.t.tolist()):
        x, y = corrupted.clean[index].tolist(), corrupted.noisy[index].tolist()
        x += [vocab_size - 1] * (recipe.data.seq_len - len(x))
        log_p = log_tokens(
            weights, vocab_size, last_hidden(weights, recipe, y, corrupted.noisy.roles_of(index).tolist())
        )
        nats = -sum(log_p[place, token] for place, (token, seen) in enumerate(zip(x, y, strict=True)) if seen != token)
        bound, loss = bound + nats / t, loss + nats * weight_of(recipe, t)
    return loss, bound


def ilm_loss(weights, recipe, vocab_size, corrupted):
    """Twice, as it is also ILM's figure."""
    loss, kept = 0, iter(corrupted.aux)
    for index in range(len(corrupted.t)):
        y, roles = corrupted.noisy[index].tolist(), corrupted.noisy.roles_of(index).tolist()
        counts, gap = torch.zeros(len(y), vocab_size, dtype=torch.float64), -1
        for token in corrupted.clean[index]:
            if next(kept):
                gap += 1
            else:
                counts[gap, token] += 1
        h, is_open = last_hidden(weights, recipe, y, roles), torch.tensor(roles) != 2
        logit, stop = weights["rate_head.weight"] @ h.T
        joint = logit[is_open, None].log_softmax(0) + log_tokens(weights, vocab_size, h[is_open])
        if counts.any():
            nats = -(counts[is_open] * joint).sum() / counts.sum() - F.logsigmoid(-stop[0])
        else:
            nats = -F.logsigmoid(stop[0])
        loss = loss + nats * (1 + (corrupted.clean.roles_of(index) == 0).sum())
    return loss, loss


def loss_and_bound(weights, recipe, vocab_size, corrupted):
    """Both in nats, summed over the batch, for the log-linear schedule. `weights` are float64."""
    if baseline := {"masked": masked_loss_and_bound, "ilm": ilm_loss}.get(recipe.objective.name):
        return baseline(weights, recipe, vocab_size, corrupted)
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
        loss = loss + terms.sum() * weight_of(recipe, t)
    return loss, bound


def muon_step(weights, momenta, model, lr, decay, beta=0.9):
    """Moves these matrices, each by its own SVD."""
    for name, weight in weights.items():
        momenta[name] = beta * momenta.get(name, 0) + weight.grad
        direction, rows = (1 - beta) * (weight.grad + beta * momenta[name]), torch.arange(len(weight))
        group = model.heads // model.query_groups
        # 0 for a query's row, 1 for a key's and 2 for a value's.
        kinds = (rows // model.head_size % (group + 2) - group + 1).clamp(min=0) * name.endswith("qkv.weight")
        weight.detach().mul_(1 - lr * decay)
        for kind in kinds.unique():
            left, values, right = torch.linalg.svd(part := direction[kinds == kind], full_matrices=False)
            values = values / values.norm().clamp(min=1e-7)
            for _ in range(5):
                values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
            weight.detach()[kinds == kind] -= lr * 0.2 * math.sqrt(max(part.shape)) * (left * values) @ right
        weight.grad = None


def float64_weights(network):
    return {name: p.detach().cpu().double().clone().requires_grad_() for name, p in network.named_parameters()}
