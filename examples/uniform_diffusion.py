"""Uniform-noise diffusion: noise replaces tokens with random ones, and the network learns which, and what they were.

did train tiny data.train=DIR objective.name=examples.uniform_diffusion:UniformDiffusion objective.power=2
"""

from dataclasses import replace

import numpy as np

from did_megatron.extend import (
    FREE,
    BackboneSpec,
    InPlaceObjective,
    Loss,
    ModelCard,
    NoisyBatch,
    ObjectiveSettings,
    Targets,
    key,
)


class UniformSettings(ObjectiveSettings):
    power: float = key(1.0, "A token has been replaced by time t with probability `t ** power`.", ge=1)


class UniformDiffusion(InPlaceObjective):
    Settings = UniformSettings
    card = ModelCard(
        "A uniform-noise diffusion language model",
        "It starts from random tokens, and rewrites those that look wrong.",
        ("diffusion-language-model", "uniform-diffusion"),
    )

    def backbone(self):
        # Each token is wrong with a chance of `noise * exp(logit)`, which vanishes with the noise, as a bound needs.
        return BackboneSpec(time_input=True, extra_logits=1)

    def noise_level(self, t):
        return t**self.settings.power

    def corrupt(self, clean, t, rng):
        whole = self.padded(clean)
        count = len(whole.tokens)
        hit = (rng.random(count) < whole.per_token(self.noise_level(t))) & (whole.roles == FREE)
        tokens = np.where(hit, rng.integers(0, self.vocab_size, count), whole.tokens)
        return NoisyBatch(clean, replace(whole, tokens=tokens), t)

    def targets(self, batch, network, device):
        original = self.padded(batch.clean).tokens
        wrong = np.flatnonzero(batch.noisy.tokens != original)
        return Targets(wrong, original[wrong], per_sequence={"weight": self.settings.power / batch.t})

    def loss(self, network, outputs, batch):
        """The negative ELBO is weight * (the sum of the chances - the sum over wrong tokens of 1 + log(chance * p))."""
        weight, sequence = batch.per_sequence["weight"], batch.target_sequences  # [sequences], [targets]
        log_chance = outputs.logits[:, 0] + batch.noise.log()[batch.packing.sequence]  # [tokens]
        chances = batch.packing.sum(log_chance.exp() * (batch.roles == FREE))  # [sequences]
        where_terms = weight * chances.index_add(0, sequence, -1 - log_chance[batch.target_rows])
        what_terms, log_p = network.cross_entropy(outputs.hidden, batch.targets, weight[sequence])
        return Loss(where_terms.sum() + what_terms, where_terms.index_add(0, sequence, -weight[sequence] * log_p))

    def start_sampling(self, state):
        super().start_sampling(state)
        rows = self.blanks(state).nonzero().squeeze(1)
        state.write(rows, (state.uniform("start")[rows] * self.vocab_size).long())

    def sample_step(self, network, state, next_t):
        """Removes the noise between t and `next_t`: each token is rewritten with that share of its chance."""
        noise = self.noise_level(state.t)
        outputs = state.run_network(network, noise)
        chance = outputs.logits[:, 0].exp() * state.per_token(noise - self.noise_level(next_t))
        rows = (self.blanks(state) & (state.uniform("rewrite") < chance)).nonzero().squeeze(1)
        state.write(rows, state.draw_tokens(network, rows))
        return next_t
