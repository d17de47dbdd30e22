"""Deletion-Insertion Diffusion. docs/method.md has the formulas."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .batch import (
    CLOSED,
    FREE,
    OPEN,
    UNTOLD,
    Blanks,
    LengthTargets,
    MicroBatch,
    NoisyBatch,
    Packing,
    PinnedSequences,
    Targets,
    log_softmax_within,
)
from .config import LENGTH_BUCKETS, BackboneSpec
from .model import Outputs, Transformer
from .process import Diffusion, InsertionProcess, Loss
from .samplers import TauLeaping
from .state import SamplerState

MAX_LOG_RATE = 20.0  # far more tokens than any gap can take, and still safe to square
_LEAST_ABSOLUTE_NOISE = 0.999e-3  # the lowest at which the paper's code trains
_TINY = 1e-200  # stands for a rate or a chance of 0 that may have to be scaled up
_RARELY = 0.02  # limits that a free sample would break at most this often do not change how it is drawn
_SHORT = 16  # below this the belief knows each length, and judges a blank better than the rates do
_DRAFTS = 48  # the most free samples that may be tried under a cap
_DRAFT_CHANCE = 1 / 24  # none is tried if fewer than this share of them would fit
_ATTEMPTS = 16  # the most proposals for the lengths of a sample's blanks
_ATTEMPT_CALLS = 64  # a sample with many blanks gets fewer, so that they take about this many network calls


class DeletionInsertion(Diffusion, InsertionProcess):
    """The DISE loss at variable length, and the DICE loss at fixed length. They differ only in `log_rates`.

    So does a blank that is told how many tokens it lacks: it has the DICE loss by itself.
    """

    takes_lengths = "ranges"

    def backbone(self) -> BackboneSpec:
        return BackboneSpec(
            time_input=not self.fixed_length,  # at fixed length the true score does not depend on t
            extra_logits=1,  # each gap's rate
            right_token=bool(self.config.right_token),
            told_lengths=bool(self.config.length_fraction),
            neighbour_gates=bool(self.config.neighbour_gates),
        )

    def corrupt_tokens(self, clean: PinnedSequences, t: np.ndarray, uniform: np.ndarray) -> NoisyBatch:
        survives = uniform >= clean.per_token(self.noise_level(t))
        return NoisyBatch(clean, clean.keep(survives | (clean.roles != FREE)), t)

    def targets(self, batch: NoisyBatch, network: Transformer, device: torch.device) -> Targets:
        gap, token, ratio = network.kernels.n_ratios(batch.clean, batch.noisy, device)
        per_sequence = {
            "missing": batch.clean.lengths - batch.noisy.lengths,
            "elbo_weight": self.elbo_weight(batch.t),
            "loss_weight": self.loss_weight(batch.t),
        }
        return Targets(gap, token, ratio, per_sequence)

    def micro_batch(self, network: Transformer, batch: NoisyBatch, filler: int, device: torch.device) -> MicroBatch:
        pack = super().micro_batch(network, batch, filler, device)
        if batch.is_told is None:
            return pack
        noisy_offsets = batch.noisy.segment_offsets
        clean_offsets = batch.clean.segment_offsets
        starts = noisy_offsets[:-1]  # this and the next four are [segments]
        kept = np.diff(noisy_offsets) - 1
        lengths = np.diff(clean_offsets) - 1
        is_told = batch.is_told[clean_offsets[:-1]]
        is_untold = ~is_told & (batch.noisy.roles[starts] == OPEN)
        lacking = np.where(is_told, lengths - kept, UNTOLD).repeat(kept + 1)
        untold_blanks = np.diff(starts[is_untold].searchsorted(batch.noisy.offsets))
        lost_share = (batch.clean.lengths - batch.noisy.lengths) / np.maximum(batch.clean.free_counts, 1)
        noise = np.where(untold_blanks, self.noise_level(batch.t), lost_share)  # as in `rates`
        targets = (torch.as_tensor(values[is_untold]).to(device) for values in (starts, kept, lengths))
        return replace(
            pack,
            noise=torch.as_tensor(np.append(noise, 0).astype(np.float32)).to(device),
            lacking=torch.as_tensor(np.pad(lacking, (0, filler), constant_values=UNTOLD)).to(device),
            length_targets=LengthTargets(*targets),
        )

    def forward(self, network: Transformer, batch: MicroBatch) -> Loss:
        outputs = network(batch)
        total, nats = self.loss(network, outputs, batch)
        if batch.length_targets is not None:
            total = total + belief_loss(outputs, batch, batch.length_targets, self.seq_len)
        return Loss(total, nats.detach()[:-1])

    def loss(self, network: Transformer, outputs: Outputs, batch: MicroBatch) -> Loss:
        sequence = batch.target_sequences  # [targets]
        weight = batch.per_sequence["loss_weight"]  # [sequences]
        missing = batch.per_sequence["missing"]
        log_rate = self.log_rates(outputs, batch.roles, batch.packing, batch.noise, missing, batch.lacking)
        ratio = batch.target_weights.to(log_rate.dtype)  # R: [targets]

        # With the score s = rate * p, the loss is the sum of s - R log s + R (log R - 1). First its terms without p.
        per_target = torch.xlogy(ratio, ratio) - ratio - ratio * log_rate.index_select(0, batch.target_rows)
        rate_terms = batch.packing.sum(log_rate.exp()).index_add(0, sequence, per_target)  # [sequences]
        token_terms, log_p = network.cross_entropy(outputs.hidden, batch.targets, weight[sequence] * ratio)
        nats = batch.per_sequence["elbo_weight"] * rate_terms.detach().index_add(0, sequence, -ratio * log_p)
        return Loss((weight * rate_terms).sum() + token_terms, nats)

    def rate_logits(self, logits: Tensor, noise: Tensor) -> Tensor:
        """Lets a variant reshape each gap's logit. Both are [tokens]. Whatever it returns, the ELBO stays a bound."""
        return logits

    def log_rates(
        self,
        outputs: Outputs,
        roles: Tensor,
        packing: Packing,
        noise: Tensor,
        missing: Tensor,
        lacking: Tensor | None = None,
    ) -> Tensor:
        """The log of the expected number of tokens missing in each gap: [tokens].

        `noise` and `missing` are [sequences]. `missing` counts the lost tokens, which only a fixed-length model knows.
        `lacking` is as in `ModelInput`.
        """
        positive_noise = noise.clamp(min=1e-12)[packing.sequence]  # filler has none, and a variant may take its log
        logit = self.rate_logits(outputs.logits[:, 0], positive_noise)
        if lacking is not None:
            return self._told_log_rates(logit, roles, packing, noise, missing, lacking)
        logit = logit.masked_fill(roles == CLOSED, -torch.inf)
        if self.fixed_length:
            return packing.log_softmax(logit) + missing.log()[packing.sequence]
        return self._free_log_rates(logit, noise, packing)

    def _free_log_rates(self, logit: Tensor, noise: Tensor, packing: Packing) -> Tensor:
        """w(t) has a pole at 0, so the bound is finite only if the rates vanish there. Each prior ensures that."""
        log_prior = noise.log()
        if self.config.absolute_rates:
            logit = logit.clamp(max=math.log(self.seq_len))
            log_prior = (log_prior - math.log(_LEAST_ABSOLUTE_NOISE)).clamp(max=0)
        elif length := self.config.prior_length:  # a text of that length's lost tokens, divided by its remaining gaps
            log_prior = log_prior + math.log(length) - (length * (1 - noise)).log1p()
        return logit + log_prior[packing.sequence]

    def _told_log_rates(
        self, logit: Tensor, roles: Tensor, packing: Packing, noise: Tensor, missing: Tensor, lacking: Tensor
    ) -> Tensor:
        """A told blank's rates sum to what it lacks. At fixed length, a sequence's other blanks share the rest."""
        count = len(logit)
        is_untold = (lacking == UNTOLD) & (roles != CLOSED)
        group = torch.where(is_untold, count + packing.sequence, (roles != FREE).cumsum(0) - 1)
        rest = missing - packing.sum(lacking.clamp(min=0) * (roles == OPEN))
        total = torch.where(is_untold, rest[packing.sequence], lacking.clamp(min=0))
        log_rate = log_softmax_within(logit, group, count + len(noise)) + total.log()
        if self.fixed_length:
            return log_rate
        return torch.where(is_untold, self._free_log_rates(logit, noise, packing), log_rate)

    def rates(self, network: Transformer, state: SamplerState) -> Tensor:
        """Runs the network, and returns each gap's expected number of missing tokens in float64: [tokens].

        It is 0 in a closed gap, and throughout a sequence that has no room. Each blank's sum is within its limits.
        """
        blanks = state.blanks
        # Given every blank's length, the true score does not depend on t. The share that is lost takes its place.
        # A network that is not told would take a high share for a long blank, so its share counts the given text too.
        present = state.lengths - (state.given_lengths if network.architecture.spec.told_lengths else 1)
        lost_share = state.room / np.maximum(state.room + present, 1)
        noise = np.where(blanks.are_all_exact, lost_share, self.noise_level(state.t))
        outputs = state.run_network(network, noise, (state.room > 0) & (state.is_stale | ~blanks.are_all_exact))
        level = state.upload(np.maximum(noise, 1e-30)).to(outputs.logits.dtype)  # a blank may still be short at t = 0
        room = state.upload(state.room).to(outputs.logits.dtype)
        log_rate = self.log_rates(outputs, state.roles, state.packing, level, room)
        rates = torch.where(state.per_token(state.room > 0), log_rate.double().clamp(max=MAX_LOG_RATE).exp(), 0)
        has_limits = blanks.any(blanks.is_limited)
        if not has_limits.any():
            return rates
        return torch.where(state.per_token(has_limits), self._within_limits(rates, state), rates)

    def _within_limits(self, rates: Tensor, state: SamplerState) -> Tensor:
        """Rescales each blank's rates, so that it expects no fewer tokens than it needs and no more than fit."""
        blanks = state.blanks
        blank = state.blank
        rates = rates.clamp(min=_TINY)
        least, most, sequence = map(state.upload, (blanks.least, blanks.most, blanks.sequence))
        expected = rates.new_zeros(len(least) + 1).index_add(0, blank, rates)[:-1]  # [blanks]
        optional = expected.minimum(most).maximum(least) - least
        wanted, unlimited = (rates.new_zeros(len(state)).index_add(0, sequence, part) for part in (optional, expected))
        has_range = blanks.any(blanks.is_range) & (not self.fixed_length)
        if has_range.any():
            state.is_squeezed = np.where(has_range, state.read(unlimited)[0] > state.room, state.is_squeezed)
        scale = state.upload(state.room - blanks.owed) / wanted.clamp(min=_TINY)
        totals = least + optional * (scale if self.fixed_length else scale.clamp(max=1))[sequence]
        return rates * torch.cat([totals / expected, totals.new_zeros(1)])[blank]

    def settle_lengths(self, network: Transformer, state: SamplerState) -> None:
        """Makes `max_tokens` a limit of the blanks. A network that has learned lengths then draws one in each range."""
        has_belief = network.architecture.spec.told_lengths
        is_capped = np.array([bool(one.max_tokens) for one in state.settings]) & (state.max_lengths < self.seq_len)
        is_capped &= has_belief or not self.fixed_length  # at fixed length, rates already sum to the room
        blanks = state.blanks
        chosen = blanks.is_limited | blanks.per_blank(is_capped)
        chosen |= blanks.is_inner & (has_belief and not self.fixed_length)  # its range is all that fits
        state.blanks = blanks.narrowed(chosen, *blanks.feasible(state.room, self.fixed_length))
        if not has_belief:
            return
        chooser = LengthChooser(network, state, self.fixed_length)
        must_draw = blanks.any(blanks.is_range) | self.fixed_length
        is_free = ~must_draw & (chooser.need_to_draw <= _RARELY)
        # A small model ends a text better by itself than at a told length. So a lone blank tries for one that fits.
        is_lone = is_capped & (blanks.counts == 1) & ~blanks.any(blanks.is_limited | blanks.is_inner)
        has_tries = state.failed_drafts < np.where(state.is_greedy, 1, _DRAFTS)
        state.is_draft = is_lone & ~must_draw & ~is_free & has_tries & (chooser.need_to_draw < 1 - _DRAFT_CHANCE)
        drawn = chooser.choose(~is_free & ~state.is_draft)
        state.blanks = drawn.narrowed(blanks.per_blank(state.is_draft), blanks.least, blanks.most)
        state.max_lengths = np.minimum(
            state.max_lengths + state.is_draft, state.lengths + blanks.sum(state.blanks.most)
        )
        state.is_planned = state.blanks.are_all_exact | state.is_draft
        state.is_stale[:] = True

    def sample_step(self, network: Transformer, state: SamplerState, next_t: np.ndarray) -> np.ndarray:
        return TauLeaping(self).step(network, state, next_t)

    def finished(self, state: SamplerState) -> np.ndarray:
        # A fixed-length sample that is still short at t = 0 takes extra steps, and so does one with a short blank.
        return (state.room == 0) | ((state.t <= 0) & (not self.fixed_length) & (state.blanks.owed == 0))


def bucket_edges(seq_len: int, device: torch.device) -> Tensor:
    """The first length of each bucket, and the end of the last: [buckets + 1]. Those past `seq_len` are empty."""
    index = torch.arange(LENGTH_BUCKETS + 1, device=device)
    return torch.where(index < 8, index, (8 + index % 8) << (index // 8 - 1).clamp(min=0)).clamp(max=seq_len)


def belief_loss(outputs: Outputs, batch: MicroBatch, targets: LengthTargets, seq_len: int) -> Tensor:
    """The cross-entropy of the untold blanks' lengths.

    The head's logits are a prior, which is multiplied by the chance that so many of a blank's tokens survive.
    So examples from all times teach the belief at t = 1, which is the only one that sampling uses.
    """
    logits = outputs.logits[targets.rows, -LENGTH_BUCKETS:]  # [blanks, buckets]
    edges = bucket_edges(seq_len, logits.device)
    kept = targets.kept[:, None].double()
    noise = batch.noise[batch.packing.sequence[targets.rows], None].double().clamp(1e-9, 1 - 1e-9)
    length = (kept / (1 - noise)).minimum(edges[1:] - 1).maximum(edges[:-1])  # the likeliest in each bucket
    lost = (length - kept).clamp(min=0)
    log_chance = (length + 1).lgamma() - (lost + 1).lgamma() + lost * noise.log()  # up to a factor for each blank
    log_chance = log_chance.masked_fill((edges[1:] <= kept) | (edges.diff() == 0), -torch.inf).log_softmax(-1)
    bucket = torch.bucketize(targets.lengths, edges, right=True) - 1
    return -(logits + log_chance.to(logits.dtype)).log_softmax(-1).gather(1, bucket[:, None]).sum()


class LengthChooser:
    """Draws an exact length for each empty blank that has a range, from the network's belief.

    A sample's blanks are drawn in turn, each given the earlier ones. That proposal ignores the later blanks' ranges,
    so it is accepted with the chance that those would have held anyway.
    """

    def __init__(self, network: Transformer, state: SamplerState, must_fill: bool) -> None:
        self._network = network
        self._state = state
        self._must_fill = must_fill
        self._asked = state.blanks
        self._is_range = state.blanks.is_range
        self._edges = bucket_edges(network.architecture.seq_len, torch.device("cpu")).numpy()
        self._ranges = state.blanks.sum(self._is_range)  # [sequences]
        self._first_belief = self._belief(self._asked, self._ranges > 0) if self._ranges.any() else None

    @cached_property
    def need_to_draw(self) -> np.ndarray:
        """An upper bound on the chance that a free sample breaks a limit, or has a short inner blank: [sequences]."""
        blanks = self._asked
        if self._first_belief is None:
            return np.zeros(len(blanks.counts))
        even_share = blanks.per_blank((self._state.room - blanks.owed) // np.maximum(blanks.counts, 1))
        least = np.maximum(blanks.least, _SHORT * blanks.is_inner)
        _, masses = self._overlaps(self._first_belief, least, np.minimum(blanks.most, blanks.least + even_share))
        return np.bincount(blanks.sequence, (1 - masses.sum(1)) * self._is_range, len(blanks.counts))

    def choose(self, is_wanted: np.ndarray) -> Blanks:
        """The blanks, with an exact length for each range of the wanted sequences."""
        state = self._state
        chosen = asked = self._asked
        ranges = self._ranges
        if (first_belief := self._first_belief) is None:
            return asked
        is_pending = is_wanted & (ranges > 0)
        attempts = np.where(state.is_greedy, 1, np.clip(_ATTEMPT_CALLS // np.maximum(ranges, 1), 1, _ATTEMPTS))
        total_odds = np.zeros(len(state))
        for attempt in range(_ATTEMPTS):
            if not is_pending.any():
                break
            proposal, chance = self._propose(first_belief, is_pending, attempt)
            is_accepted = state.sequence_uniform(f"accept {attempt}") < chance
            # In case none is accepted, one is kept in proportion to its odds.
            odds = chance / np.maximum(1 - chance, 1e-12)
            total_odds += odds
            is_kept = is_accepted | (state.sequence_uniform(f"keep {attempt}") * total_odds <= odds)
            chosen = chosen.narrowed(asked.per_blank(is_pending & is_kept), proposal.least, proposal.most)
            is_pending = is_pending & ~is_accepted & (attempt + 1 < attempts)
        return chosen

    def _propose(self, belief: np.ndarray, is_pending: np.ndarray, attempt: int) -> tuple[Blanks, np.ndarray]:
        """Exact lengths for the pending sequences' ranges, and each sequence's chance of acceptance."""
        state = self._state
        blanks = self._asked
        ranges = self._ranges
        turn_of = self._is_range.cumsum() - 1 - blanks.per_blank(ranges.cumsum() - ranges)  # [blanks]
        chance = np.ones(len(state))
        for turn in range(ranges[is_pending].max()):
            is_drawn = self._is_range & (turn_of == turn) & blanks.per_blank(is_pending)
            belief = self._belief(blanks, is_pending & (ranges > turn)) if turn else belief
            uniform = np.where(state.is_greedy, 0.5, state.sequence_uniform(f"length {attempt} {turn}"))
            least, most = blanks.feasible(state.room, self._must_fill)
            owners = blanks.sequence[is_drawn]
            lengths = np.zeros_like(least)
            lengths[is_drawn], inside = self._draw(belief[is_drawn], least[is_drawn], most[is_drawn], uniform[owners])
            blanks = blanks.narrowed(is_drawn, lengths, lengths)
            chance[owners] *= inside if turn else 1
        return blanks, chance

    def _belief(self, blanks: Blanks, needed: np.ndarray) -> np.ndarray:
        """The chance of each bucket of lengths, when the network is told the exact blanks: [blanks, buckets]."""
        state = self._state
        state.blanks = blanks
        state.is_stale[:] = True
        logits = state.run_network(self._network, np.ones(len(state)), needed).logits
        starts = state.find(state.roles == OPEN, blanks.counts).indices
        (values,) = state.read(logits[starts, -LENGTH_BUCKETS:].flatten())
        values = np.where(np.diff(self._edges), values.reshape(-1, LENGTH_BUCKETS), -np.inf)
        return torch.from_numpy(values).softmax(-1).numpy() + _TINY

    def _overlaps(self, belief: np.ndarray, least: np.ndarray, most: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The buckets' edges within each blank's limits, and the belief between them. It is even within a bucket."""
        edges = self._edges.clip(least[:, None], most[:, None] + 1)
        return edges, belief * np.diff(edges) / np.maximum(np.diff(self._edges), 1)

    def _draw(
        self, belief: np.ndarray, least: np.ndarray, most: np.ndarray, uniform: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """A length within each blank's limits, and the belief's mass within them."""
        edges, masses = self._overlaps(belief, least, most)
        cumulative = np.pad(masses.cumsum(1), [(0, 0), (1, 0)])
        inside = cumulative[:, -1]
        places = [np.interp(*arguments) for arguments in zip(uniform * inside, cumulative, edges, strict=True)]
        return np.array(places, np.int64).clip(least, most), inside
