"""Generations that step together through one network."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import mlx.core as mx

from mlxgpt.infer.drafts import STEP_WIDTHS
from mlxgpt.infer.prefixes import Prefixes, Source, Text
from mlxgpt.infer.processors import process
from mlxgpt.infer.request import Drawn, Generation
from mlxgpt.infer.runner import RowCache
from mlxgpt.infer.sampler import choose, log_probabilities, not_finite, top_tokens
from mlxgpt.integers import power_of_two


@dataclass
class _Step:
    """Work that the device has been given. All but the logits may have to wait for the host."""

    drafts: list[int]
    logits: mx.array  # (rows, 1 + drafts, vocabulary)
    tokens: mx.array | None = None
    details: list[mx.array] = field(default_factory=list)  # See `_details`.
    allowed_logprobs: mx.array | None = None  # Of the tokens, under the constraint.


class RunningBatch:
    """While the host reads one step's tokens, the device already runs the next step.

    A processor that follows the text holds up only the choice, so a constraint's mask is made
    while the forward pass runs. Running ahead stops to change rows, or to check draft tokens.
    """

    def __init__(self, first: list[Generation], cache: RowCache, prefixes: Prefixes) -> None:
        self.runner = first[0].runner
        self.cache = cache
        self._rows: list[Generation | None] = list(first)  # None is padding.
        self._joining: list[tuple[list[Generation], RowCache]] = []
        self._leaving: dict[int, Text] = {}  # Rows that have ended, and are yet to be kept.
        self._prefixes = prefixes
        self._ahead: _Step | None = None
        self._holds_nans = False  # In a place that a failed row has left.
        self._is_guessing = False  # The last drafts were the drafter's, and not forced tokens.

    @property
    def members(self) -> list[Generation]:
        joining = (row for rows, _ in self._joining for row in rows)
        return [*filter(None, self._rows), *joining]

    def sources(self) -> Iterator[Source]:
        """Its rows, from which a new request may copy what it shares with their prompts."""
        groups: list[tuple[Sequence[Generation | None], RowCache]] = [(self._rows, self.cache)]
        for rows, cache in (*groups, *self._joining):
            for index, row in enumerate(rows):
                if row and row.text_read:
                    yield Source(row.text_read, cache, index, is_running=True)
        for index, text in self._leaving.items():
            yield Source(text, self.cache, index, is_running=True)

    def join(self, generations: list[Generation], cache: RowCache) -> None:
        self._joining.append((generations, cache))

    def advance(self) -> list[Generation]:
        """Give each row its next tokens. Returns the rows that left with a full window."""
        if all(member.request.cancelled for member in self.members) and not self._joining:
            return self._release()
        if self._ahead is None:
            self._regroup()
        step = self._ahead or self._launch_from_host()
        tokens = self._choose(step, ahead=0) if step.tokens is None else step.tokens
        self._ahead = self._launch(tokens, [], ahead=1) if self._may_run_ahead(step) else None
        self._deliver(step, tokens)
        return self._release()

    def _regroup(self) -> None:
        """New rows take the places of those that left. Only a new size copies the whole cache."""
        left = [(text, self.cache.row(index)) for index, text in self._leaving.items()]
        self._leaving = {}
        if self.members:
            self._seat_members()
        else:
            self.cache = self.runner.new_cache()
        if left:
            # Layer by layer, so that each old buffer is freed as soon as it has been divided.
            caches = [cache for _, cache in left] + [self.cache] * bool(self.members)
            mx.eval(list(zip_longest(*(cache.arrays for cache in caches))))
        for text, cache in left:
            self._prefixes.keep(text, cache)

    def _seat_members(self) -> None:
        count, live = len(self.members), [index for index, row in enumerate(self._rows) if row]
        if not live:
            first, self.cache = self._joining.pop(0)
            self._rows, live = list(first), list(range(len(first)))
        size = power_of_two(count) if self.runner.fixed_shapes else count
        # Padding costs arithmetic, but less than copying the cache whenever a row leaves.
        if size > len(self._rows) or 2 * size <= len(self._rows) or self._holds_nans:
            padding, self._holds_nans = size - len(live), False
            self.cache = self.cache.select(live + live[:1] * padding)
            self._rows = [self._rows[index] for index in live] + [None] * padding
        for generations, cache in self._joining:
            self.cache.park(free := [index for index, row in enumerate(self._rows) if not row])
            self.cache.put(free[: len(generations)], cache)
            for index, generation in zip(free, generations, strict=False):
                self._rows[index] = generation
        self._joining = []

    def _may_run_ahead(self, step: _Step) -> bool:
        live, lone = [row for row in self._rows if row], self._lone_row()
        shrinks = 2 * len(live) <= len(self._rows)
        # This step gives the first forced token, and the next can then read the others.
        will_draft = lone and ((lone.drafter and lone.drafter.ready) or len(lone.forced()) > 1)
        if self._joining or self._leaving or shrinks or step.drafts or will_draft:
            return False
        if lone and lone.awaits_first_token:  # It would wait while the next step is launched.
            return False
        return all(row.room > 1 for row in live) and any(row.remaining > 1 for row in live)

    def _lone_row(self) -> Generation | None:
        """Drafting uses spare arithmetic, which a batch of several rows does not have."""
        return self._rows[0] if len(self._rows) == 1 and self.runner.can_draft else None

    def _launch_from_host(self) -> _Step:
        row = self._lone_row()
        if drafts := self._drafts(row) if row and row.remaining > 1 else []:
            self.cache.mark()
        ids = [[row.window[-1] if row else 0, *drafts] for row in self._rows]
        return self._launch(mx.array(ids), drafts, ahead=0)

    def _drafts(self, row: Generation) -> list[int]:
        """Tokens that a constraint forces are drafts that cannot be wrong."""
        drafts = row.drafter.draft(row.window) if row.drafter and row.drafter.ready else []
        self._is_guessing = drafts[: len(forced := row.forced())] == forced
        drafts = drafts if self._is_guessing else forced
        if not self.runner.fixed_shapes:
            return drafts[: min(row.room, row.remaining, STEP_WIDTHS[-1]) - 1]
        # On a GPU, a width that is already compiled beats a narrower one.
        widths = [1, *(width for width in STEP_WIDTHS if width <= row.room)]
        width = next((width for width in widths if width > len(drafts)), widths[-1])
        return (drafts + drafts[-1:] * width)[: width - 1]

    def _launch(self, ids: mx.array, drafts: list[int], ahead: int) -> _Step:
        self.cache.park([index for index, row in enumerate(self._rows) if not row])
        step = _Step(drafts, self.runner.logits(self.cache, ids))
        if any(one.follows_text for row in self._rows if row for one in row.processors):
            mx.async_eval(step.logits)
        else:
            self._choose(step, ahead)
        return step

    def _choose(self, step: _Step, ahead: int) -> mx.array:
        live, width = [row for row in self._rows if row], step.logits.shape[1]
        filled = [row or live[0] for row in self._rows]
        draws = [row.draws(ahead, width) if row else [0.0] * width for row in self._rows]
        logits = process(step.logits, [row.processors for row in filled], step.drafts)
        step.tokens = tokens = choose(logits, [row.request.sampling for row in filled], draws)
        counts = [row.request.top_logprobs for row in live if row.request.top_logprobs is not None]
        if counts:
            step.details = _details(step.logits, tokens, max(1, *counts))
        if any(row.request.matcher and row.request.matcher.has_choices for row in live):
            step.allowed_logprobs = _of(tokens, log_probabilities(logits))
        mx.async_eval(tokens, step.details, step.allowed_logprobs)
        return tokens

    def _deliver(self, step: _Step, tokens: mx.array) -> None:
        ids: Any = tokens.tolist()
        details: list[Any] = [array.tolist() for array in step.details]
        allowed: Any = step.allowed_logprobs is not None and step.allowed_logprobs.tolist()
        for index, row in enumerate(self._rows):
            if row:
                drawn = _drawn(row, ids[index], [part[index] for part in details])
                if allowed:
                    pairs = zip(drawn, allowed[index], strict=True)
                    drawn = [one._replace(allowed_logprob=value) for one, value in pairs]
                right = _deliver_row(row, step.drafts, drawn)
                if step.drafts:
                    self.cache.rewind(len(row.window) - 1)
                    if row.drafter and self._is_guessing:
                        row.drafter.learn(len(step.drafts), right)

    def _release(self) -> list[Generation]:
        full = []
        for index, row in enumerate(self._rows):
            if row and row.request.cancelled:
                row.finish("cancelled")
            if row and row.failed:
                self._prefixes.clear()  # A mask cannot hide its NaNs from a later request.
                self._rows[index], self._holds_nans = None, True
            elif row and row.finished:
                if row.text_read:
                    self._leaving[index] = row.text_read.extended(row.window)
                self._rows[index] = None
            elif row and not row.room:
                full.append(row)
                self._rows[index] = None
        if not any(self._rows):
            self._ahead = None
        if self._leaving and self._ahead is None:
            self._regroup()
        return full


def _of(tokens: mx.array, logprobs: mx.array) -> mx.array:
    return mx.take_along_axis(logprobs, tokens[..., None], axis=-1)[..., 0]


def _details(logits: mx.array, tokens: mx.array, count: int) -> list[mx.array]:
    """The tokens' log-probabilities, the top ids, and theirs."""
    logprobs = log_probabilities(logits)
    top = top_tokens(logprobs, count)
    return [_of(tokens, logprobs), top, mx.take_along_axis(logprobs, top, axis=-1)]


def _drawn(row: Generation, tokens: list[int], details: list[Any]) -> list[Drawn]:
    if (count := row.request.top_logprobs) is None:
        return [Drawn(token) for token in tokens]
    return [
        Drawn(token, logprob, tuple(zip(ids, logprobs, strict=True))[:count])
        for token, logprob, ids, logprobs in zip(tokens, *details, strict=True)
    ]


def _deliver_row(row: Generation, drafts: list[int], drawn: list[Drawn]) -> int:
    """Each token counts only if every draft before it was right. Says how many were."""
    for place, one in enumerate(drawn):
        row.drafted_tokens += place > 0
        if one.token < 0:
            row.end(not_finite())
        else:
            row.accept(one)
        if row.finished or drafts[place : place + 1] != [one.token]:
            break
    return place
