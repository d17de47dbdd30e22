"""A sampler for DID that inserts its most confident tokens first, as MaskGIT (Chang et al., 2022) unmasks them.

did sample RUN --sampler examples.confident_first:ConfidentFirst
"""

from did_megatron.extend import DID, Sampler


class ConfidentFirst(Sampler):
    fits = DID

    def step(self, network, state, next_t):
        rates = self.objective.rates(network, state)  # [tokens]: how many tokens each gap is missing
        share = self.objective.share_to_restore(state.t, next_t)  # [sequences]

        # Insert as many tokens as the default sampler would.
        fires = state.uniform("gap") < rates * state.per_token(share)
        counts = state.packing.sum(fires.long()).cpu().numpy()

        # Draw a token for every open gap. Its confidence is how likely it is to be missing there.
        gaps = (rates > 0).nonzero().squeeze(1)
        tokens = state.draw_tokens(network, gaps)
        confidence = rates[gaps].log() + state.log_probs(network, gaps, tokens)
        state.insert(gaps, tokens, priority=confidence, limits=counts)
        return next_t
