"""An endless stream of examples. What stands at each position depends only on the data and the seed."""

import copy
import hashlib
import itertools
import math
from collections.abc import Iterator
from fractions import Fraction

from pydantic import BaseModel

from did_megatron.data_pipeline.dataset import Dataset
from did_megatron.data_pipeline.epochs import Epochs
from did_megatron.data_pipeline.examples import Cutting, Examples
from did_megatron.data_pipeline.locations import parse_mix
from did_megatron.data_pipeline.remote import Access
from did_megatron.data_pipeline.sequences import Batch, Body
from did_megatron.errors import InputError

# Groups in memory at once, over all sources of a mix.
POOL_GROUPS = 8


class Bookmark(BaseModel):
    """How a source is shuffled, and how many of its examples have been taken."""

    fingerprint: str
    number: int  # added to the stream's seed
    pool_size: int
    taken: int = 0


class Stream:
    """A seekable mix of datasets, which take turns so that each has its share of the tokens and its own epochs."""

    def __init__(self, mix: str, cutting: Cutting, seed: int, access: Access | None = None) -> None:
        self._shares, locations = zip(*parse_mix(mix), strict=True)
        self.datasets = [Dataset(location, access) for location in locations]
        self.tokenizer = self.datasets[0].tokenizer
        for dataset in self.datasets:
            if not self.tokenizer.same_as(dataset.tokenizer):
                raise InputError(
                    f"{dataset.location} was prepared with the tokenizer {dataset.tokenizer.info.name}, "
                    f"and {locations[0]} with {self.tokenizer.info.name}"
                )
        self.tokenizer = self.tokenizer.with_info(
            chat_template=_chat_template_of(self.datasets),
            joins_pairs=any(dataset.tokenizer.info.joins_pairs for dataset in self.datasets),
        )
        self._seed, self._examples = seed, [Examples(dataset, cutting) for dataset in self.datasets]
        self._own = [
            Bookmark(fingerprint=dataset.fingerprint, number=number, pool_size=max(2, math.ceil(POOL_GROUPS * share)))
            for number, (dataset, share) in enumerate(zip(self.datasets, self._shares, strict=True))
        ]  # as at position 0
        self._dropped: list[Bookmark] = []
        self.sources = self._shuffled()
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

    def bookmarks(self, position: int) -> list[Bookmark]:
        """The bookmarks at `position`: its sources' in their order, and then those of any that an earlier mix had."""
        own = zip(self._own, self._turns(position), strict=True)
        return [mark.model_copy(update={"taken": mark.taken + turns}) for mark, turns in own] + self._dropped

    def going_on_from(self, bookmarks: list[Bookmark], position: int) -> "Stream":
        """A stream in which, at `position`, each source is where its bookmark says. One with none is at its start."""
        stream, fresh = copy.copy(self), itertools.count(1 + max(mark.number for mark in bookmarks))
        stream._own, stream._dropped = [], list(bookmarks)
        for ours, turns in zip(self._own, self._turns(position), strict=True):
            if mark := next((mark for mark in stream._dropped if mark.fingerprint == ours.fingerprint), None):
                stream._dropped.remove(mark)
            else:
                mark = ours.model_copy(update={"number": next(fresh), "taken": 0})
            stream._own.append(mark.model_copy(update={"taken": mark.taken - turns}))
        stream.sources = stream._shuffled()
        return stream

    def take(self, position: int, count: int) -> Batch:
        """The `count` examples from `position` on."""
        return Batch.after(self.tokenizer.info.bos, self.bodies(position, count))

    def take_tokens(self, position: int, tokens: int) -> Batch:
        """As many examples from `position` on as come nearest to `tokens`, and at least one."""
        return Batch.after(self.tokenizer.info.bos, self.bodies_for(position, tokens))

    def bodies(self, position: int, count: int) -> list[Body]:
        """The examples of `take`, as views that have not been copied into a batch."""
        return list(itertools.islice(self._bodies(position), count))

    def bodies_for(self, position: int, tokens: int) -> list[Body]:
        """Those of `take_tokens`."""
        bodies: list[Body] = []
        for body in self._bodies(position):
            if bodies and 2 * tokens < len(body.tokens) + 1:
                break
            bodies.append(body)
            tokens -= len(body.tokens) + 1
        return bodies

    def _shuffled(self) -> list[Epochs]:
        pairs = zip(self._examples, self._own, strict=True)
        return [Epochs(examples, mark.pool_size, self._seed + mark.number) for examples, mark in pairs]

    def _claimed(self, position: int, source: int) -> tuple[int, int]:
        """How many earlier positions a source takes (position x claim, rounded), and the division's remainder.

        So a seek is a division, and the source's turn is when that count rises.
        """
        numerator, denominator = self._claims[source]
        return divmod(position * numerator + denominator // 2, denominator)

    def _turns(self, position: int) -> Iterator[int]:
        """How many of the positions before this one each source takes."""
        for source in range(len(self._own)):
            yield (taken := self._claimed(position, source)[0])
            position -= taken

    def _bodies(self, position: int, first: int = 0) -> Iterator[Body]:
        """The examples from `position` on, in the mix of the sources from `first` on."""
        (taken, excess), (numerator, denominator) = self._claimed(position, first), self._claims[first]
        own = self.sources[first].bodies(self._own[first].taken + taken)
        if first == len(self.sources) - 1:
            return own
        others = self._bodies(position - taken, first + 1)

        def take_turns(excess: int) -> Iterator[Body]:
            while True:
                rises, excess = divmod(excess + numerator, denominator)
                yield next(own if rises else others)

        return take_turns(excess)


def _chat_template_of(datasets: list[Dataset]) -> str | None:
    """The template that a model learns from a mix: that of its conversations, or else any that a tokenizer brought."""
    known = [dataset for dataset in datasets if dataset.tokenizer.info.chat_template]
    chats = {dataset.tokenizer.info.chat_template: dataset for dataset in known if dataset.manifest.is_chat}
    if len(chats) > 1:
        raise InputError(f"{' and '.join(chat.location for chat in chats.values())} have different chat templates")
    return next((dataset.tokenizer.info.chat_template for dataset in [*chats.values(), *known]), None)
