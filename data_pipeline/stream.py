"""An endless stream of examples. The example at each position depends only on the data and the seed."""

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
    """A seekable mix of datasets. Each dataset gets its share of the tokens, and has epochs of its own."""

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
        self._seed = seed
        self._examples = [Examples(dataset, cutting) for dataset in self.datasets]
        self._origins = [
            Bookmark(fingerprint=dataset.fingerprint, number=number, pool_size=max(2, math.ceil(POOL_GROUPS * share)))
            for number, (dataset, share) in enumerate(zip(self.datasets, self._shares, strict=True))
        ]  # each source's bookmark at position 0
        self._dropped: list[Bookmark] = []  # of sources that only an earlier mix had
        self.sources = self._shuffled()
        # Exact fractions, so that every machine interleaves the sources in the same way.
        lengths = [1 + Fraction(source.examples.tokens, source.examples.size) for source in self.sources]
        rates = [share / length for share, length in zip(self._shares, lengths, strict=True)]
        self.mean_length = float(1 / sum(rates))  # of an example, with its BOS
        # Each source takes this fraction of the positions that the sources before it leave.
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
        """The bookmarks at `position`: one for each source in order, and then those of dropped sources."""
        origins = zip(self._origins, self._turns(position), strict=True)
        return [mark.model_copy(update={"taken": mark.taken + turns}) for mark, turns in origins] + self._dropped

    def going_on_from(self, bookmarks: list[Bookmark], position: int) -> "Stream":
        """A stream in which each source is at its bookmark at `position`. A source with none is at its start."""
        unused_numbers = itertools.count(1 + max(mark.number for mark in bookmarks))
        stream = copy.copy(self)
        stream._origins = []
        stream._dropped = list(bookmarks)
        for ours, turns in zip(self._origins, self._turns(position), strict=True):
            if mark := next((mark for mark in stream._dropped if mark.fingerprint == ours.fingerprint), None):
                stream._dropped.remove(mark)
            else:
                mark = ours.model_copy(update={"number": next(unused_numbers), "taken": 0})
            stream._origins.append(mark.model_copy(update={"taken": mark.taken - turns}))
        stream.sources = stream._shuffled()
        return stream

    def take(self, position: int, count: int) -> Batch:
        """The `count` examples from `position` on."""
        return Batch.after(self.tokenizer.info.bos, self.bodies(position, count))

    def bodies(self, position: int, count: int) -> list[Body]:
        """The examples of `take`, as views that have not been copied into a batch."""
        return list(itertools.islice(self._bodies(position), count))

    def bodies_for(self, position: int, tokens: int) -> list[Body]:
        """The examples from `position` on whose total length is nearest to `tokens`. There is at least one."""
        bodies: list[Body] = []
        for body in self._bodies(position):
            if bodies and 2 * tokens < len(body.tokens) + 1:
                break
            bodies.append(body)
            tokens -= len(body.tokens) + 1
        return bodies

    def _shuffled(self) -> list[Epochs]:
        pairs = zip(self._examples, self._origins, strict=True)
        return [Epochs(examples, mark.pool_size, self._seed + mark.number) for examples, mark in pairs]

    def _claimed(self, position: int, source: int) -> tuple[int, int]:
        """How many earlier positions a source takes, and the remainder of that rounded division.

        A source takes a position whenever this count rises, so a seek needs only one division for each source.
        """
        numerator, denominator = self._claims[source]
        return divmod(position * numerator + denominator // 2, denominator)

    def _turns(self, position: int) -> Iterator[int]:
        """How many of the positions before this one each source takes."""
        for source in range(len(self._origins)):
            yield (taken := self._claimed(position, source)[0])
            position -= taken

    def _bodies(self, position: int, first: int = 0) -> Iterator[Body]:
        """The examples from `position` on, in the mix of the sources from `first` on."""
        taken, remainder = self._claimed(position, first)
        numerator, denominator = self._claims[first]
        ours = self.sources[first].bodies(self._origins[first].taken + taken)
        if first == len(self.sources) - 1:
            yield from ours
        others = self._bodies(position - taken, first + 1)
        while True:
            rises, remainder = divmod(remainder + numerator, denominator)
            yield next(ours if rises else others)


def _chat_template_of(datasets: list[Dataset]) -> str | None:
    """The template that a model learns from a mix: that of its conversations, or else any tokenizer's."""
    known = [dataset for dataset in datasets if dataset.tokenizer.info.chat_template]
    chats = {dataset.tokenizer.info.chat_template: dataset for dataset in known if dataset.manifest.is_chat}
    if len(chats) > 1:
        raise InputError(f"{' and '.join(chat.location for chat in chats.values())} have different chat templates")
    return next((dataset.tokenizer.info.chat_template for dataset in [*chats.values(), *known]), None)
