"""An endless stream of examples. What stands at each position depends only on the data and the seed."""

import hashlib
import itertools
import math
from collections.abc import Iterator
from fractions import Fraction

from data_pipeline.dataset import Dataset
from data_pipeline.epochs import Epochs
from data_pipeline.errors import InputError
from data_pipeline.examples import Cutting, Examples
from data_pipeline.locations import parse_mix
from data_pipeline.remote import Access
from data_pipeline.sequences import Batch, Body

# Groups in memory at once, over all sources of a mix.
POOL_GROUPS = 8


class Stream:
    """Sources take turns so that each has its share of the tokens, and each goes through epochs of its own."""

    def __init__(self, mix: str, cutting: Cutting, seed: int, access: Access | None = None) -> None:
        self._shares, locations = zip(*parse_mix(mix), strict=True)
        self.datasets = [Dataset(location, access) for location in locations]
        self.tokenizer = self.datasets[0].tokenizer
        for dataset in self.datasets:
            if not self.tokenizer.info.same_as(dataset.tokenizer.info):
                raise InputError(
                    f"{dataset.location} was prepared with the tokenizer {dataset.tokenizer.info.name}, "
                    f"and {locations[0]} with {self.tokenizer.info.name}"
                )
        self.sources = [
            Epochs(Examples(dataset, cutting), max(2, math.ceil(POOL_GROUPS * share)), seed + number)
            for number, (dataset, share) in enumerate(zip(self.datasets, self._shares, strict=True))
        ]
        # Exact fractions, so that every machine takes the same turns.
        lengths = [1 + Fraction(source.examples.tokens, source.examples.size) for source in self.sources]
        rates = [share / length for share, length in zip(self._shares, lengths, strict=True)]
        self.mean_length = float(1 / sum(rates))  # of an example, with its BOS
        # Of the positions that the sources before it leave, each takes this fraction.
        self._claims = [(rate / sum(rates[number:])).as_integer_ratio() for number, rate in enumerate(rates)]

    def __str__(self) -> str:
        if len(self.sources) == 1:
            return str(self.sources[0].examples)
        shares = zip(self._shares, self.sources, strict=True)
        return "a mix of" + "".join(f"\n  {100 * float(share):.3g}% {source.examples}" for share, source in shares)

    @property
    def fingerprint(self) -> str:
        if len(self.datasets) == 1:
            return self.datasets[0].fingerprint
        parts = (f"{share}:{dataset.fingerprint}" for share, dataset in zip(self._shares, self.datasets, strict=True))
        return hashlib.sha256(",".join(parts).encode()).hexdigest()

    def take(self, position: int, count: int) -> Batch:
        """The `count` examples from `position` on."""
        return Batch.after(self.tokenizer.info.bos, list(itertools.islice(self._bodies(position), count)))

    def take_tokens(self, position: int, tokens: int) -> Batch:
        """As many examples from `position` on as come nearest to `tokens`, and at least one."""
        bodies: list[Body] = []
        for body in self._bodies(position):
            if bodies and 2 * tokens < len(body.tokens) + 1:
                break
            bodies.append(body)
            tokens -= len(body.tokens) + 1
        return Batch.after(self.tokenizer.info.bos, bodies)

    def _bodies(self, position: int, first: int = 0) -> Iterator[Body]:
        """Of the mix of the sources from `first` on."""
        if first == len(self.sources) - 1:
            return self.sources[first].bodies(position)
        numerator, denominator = self._claims[first]
        # Its count is position x claim, rounded. So a seek is a division, and its turn is when that count rises.
        taken, excess = divmod(position * numerator + denominator // 2, denominator)
        own, others = self.sources[first].bodies(taken), self._bodies(position - taken, first + 1)

        def take_turns(excess: int) -> Iterator[Body]:
            while True:
                rises, excess = divmod(excess + numerator, denominator)
                yield next(own if rises else others)

        return take_turns(excess)
