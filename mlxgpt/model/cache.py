"""What each layer remembers of earlier tokens, so that a new token costs one short step."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import mlx.core as mx

from mlxgpt.integers import power_of_two, round_up
from mlxgpt.metal import attention, cached_attention

Arrays = tuple[mx.array, ...]
RecurrentInputs = dict[int, mx.array]  # By layer, what `RecurrentState.advance` was given.

SMALLEST_CAPACITY = 256
_WINDOW_REACH = 16  # Tokens kept before a window, so that the newest ones can be taken back.
_WINDOW_ROOM = 64  # Steps up to this wide all find a window's buffer at one size.
_LAYERS_PER_START = 3
_LARGE_ROW_BYTES = 2**21  # From here on, a plain copy for each row beats one gather for all.


def capacity_for(tokens: int) -> int:
    """256, 512, 768, 1024, 1536, 2048, 3072…: few shapes, and at most a third left unused."""
    step = max(SMALLEST_CAPACITY, power_of_two(tokens) // 4)
    return round_up(max(tokens, 1), step)


class Place:
    """Where in their buffers the rows' new keys go.

    `filled` is one number if the rows are alike: then only the filled part is read, with no mask.
    As an array it shapes nothing, so the pass compiles once.
    """

    def __init__(self, filled: int | mx.array, width: int) -> None:
        self.filled = filled
        if isinstance(filled, mx.array):
            self.slots = (filled[:, None] + mx.arange(width))[:, None, :, None]  # (B, 1, T, 1)


class Step:
    """The layers' caches, and where each row stands, during one forward pass of `width` tokens.

    `in_window` is how many tokens the windowed layers hold, if they have dropped some. Where
    nothing is compiled, `longest` spares reading past the end of the longest row, and with
    `starts_early` the device works on the first layers while Python still lays out the others.
    """

    def __init__(
        self,
        layers: Sequence["LayerCache"],
        lengths: int | mx.array,
        width: int,
        in_window: int | mx.array | None = None,
        longest: int | None = None,
        starts_early: bool = False,
    ) -> None:
        self.layers, self.lengths, self.longest = layers, lengths, longest
        self.whole = Place(lengths, width)
        self.windowed = self.whole if in_window is None else Place(in_window, width)
        self.recurrent_inputs: RecurrentInputs = {}
        self.halfway: Arrays = ()  # Ready once the first half of the caches have been read.
        self._starts_early, self._attended = starts_early, 0
        self._half = sum(isinstance(layer, KeyValueCache) for layer in layers) // 2

    def reached(self, q: mx.array, stored: Arrays) -> None:
        """Called as each attention layer begins to read its cache."""
        if self._attended == self._half:
            self.halfway = (q,)
        self._attended += 1
        if self._starts_early and self._attended % _LAYERS_PER_START == 0:
            mx.async_eval(stored)


class LayerCache:
    """As it is, for a layer that stores nothing.

    MLX writes in place only while nothing else holds the same array, and otherwise copies, so
    caches may share arrays safely.
    """

    arrays: Arrays = ()  # Rows come first in each. They are the compiled step's inputs and outputs.
    window: int | None = None
    reach: float = math.inf  # How many of the newest tokens it can always take back.

    def resize(self, capacity: int, dropped: Sequence[int] = ()) -> None:
        """Make room for `capacity` tokens, after dropping the oldest few of each row."""

    def bytes_for(self, capacity: int) -> int:
        """For one row."""
        return sum(array.nbytes // len(array) for array in self.arrays)

    def replay(self, earlier: Arrays, inputs: mx.array) -> None:
        """Become what `earlier` arrays would be after a step with these recurrent inputs."""


class KeyValueCache(LayerCache):
    """Keys and values, (rows, kv_heads, capacity, head_dim), with each row filled from the left."""

    def __init__(self, kv_heads: int, head_dim: int, window: int | None, dtype: mx.Dtype) -> None:
        self.arrays = (mx.zeros((1, kv_heads, 0, head_dim), dtype),) * 2
        self.window, self.reach = window, _WINDOW_REACH if window else math.inf

    def resize(self, capacity: int, dropped: Sequence[int] = ()) -> None:
        if any(dropped) or capacity != self.arrays[0].shape[2]:
            self.arrays = tuple(_resized(array, capacity, dropped) for array in self.arrays)

    def bytes_for(self, capacity: int) -> int:
        return capacity * sum(x.shape[1] * x.shape[3] * x.itemsize for x in self.arrays)

    def store(self, k: mx.array, v: mx.array, step: Step) -> None:
        """Both are (B, H, T, D)."""
        place = step.windowed if self.window else step.whole
        pairs = zip(self.arrays, self._encoded(k, v), strict=True)
        if isinstance(start := place.filled, int):
            # Assigning to a slice rebinds the Python object, which another cache may hold.
            copies = [(mx.array(array), new) for array, new in pairs]
            for array, new in copies:
                array[:, :, start : start + k.shape[2]] = new
            self.arrays = tuple(array for array, _ in copies)
        else:  # One dispatch each; mx.slice_update with a start held in an array takes two.
            self.arrays = tuple(mx.put_along_axis(x, place.slots, new, axis=2) for x, new in pairs)

    def attend(self, q: mx.array, step: Step, scale: float, sinks: mx.array | None) -> mx.array:
        """Over all that is stored, which includes this step's keys."""
        step.reached(q, self.arrays)
        window = self.window
        if isinstance(filled := (step.windowed if window else step.whole).filled, int):
            seen = slice(max(0, filled + 1 - window) if window else 0, filled + q.shape[2])
            k, v = self._decoded(self._stored(seen))
            return attention(q, k, v, scale=scale, window=window, sinks=sinks)
        stored = self._stored(slice(step.longest)) if step.longest else self.arrays
        return self._attention(q, stored, filled, scale=scale, window=window, sinks=sinks)

    def _stored(self, tokens: slice) -> Arrays:
        return tuple(x[:, :, tokens] for x in self.arrays)

    def _encoded(self, k: mx.array, v: mx.array) -> Arrays:
        """The arrays that keys and values are stored as."""
        return k, v

    def _decoded(self, stored: Arrays) -> Arrays:
        return stored

    def _attention(self, q: mx.array, stored: Arrays, filled: mx.array, **options: Any) -> mx.array:
        return cached_attention(q, stored[0], stored[1], filled, **options)


class RecurrentState(LayerCache):
    reach = 0

    def __init__(
        self, arrays: Arrays, mix: Callable[[mx.array, Arrays], tuple[mx.array, Arrays]]
    ) -> None:
        self.arrays, self._mix = arrays, mix

    def advance(self, inputs: mx.array) -> mx.array:
        mixed, self.arrays = self._mix(inputs, self.arrays)
        return mixed

    def replay(self, earlier: Arrays, inputs: mx.array) -> None:
        self.arrays = earlier
        if inputs.shape[1]:
            self.advance(inputs)


class _Mark(NamedTuple):
    """The recurrent states at one length, and what each step since has fed them."""

    length: int
    states: dict[int, Arrays]
    steps: list[RecurrentInputs]


class Cache:
    """A cache for each layer, and how many tokens each row has read.

    Windowed layers drop their oldest tokens together, in one move when their buffers are full.
    """

    def __init__(self, layers: Sequence[LayerCache]) -> None:
        self.layers = list(layers)
        self.reach = min(layer.reach for layer in layers)
        self._window = max(layer.window or 0 for layer in layers)
        self._lengths: tuple[int, ...] = (0,)
        self._dropped: tuple[int, ...] = (0,)  # By the windowed layers, from each row.
        self._mark: _Mark | None = None

    @property
    def lengths(self) -> tuple[int, ...]:
        return self._lengths

    @property
    def in_window(self) -> tuple[int, ...] | None:
        """How many tokens of each row the windowed layers hold, if there are such layers."""
        pairs = zip(self._lengths, self._dropped, strict=True)
        return tuple(length - dropped for length, dropped in pairs) if self._window else None

    @property
    def arrays(self) -> list[mx.array]:
        return [array for layer in self.layers for array in layer.arrays]

    @property
    def is_marked(self) -> bool:
        return self._mark is not None

    def bytes_for(self, tokens: int) -> int:
        whole, windowed = self._capacities(tokens, 1)
        return sum(layer.bytes_for(windowed if layer.window else whole) for layer in self.layers)

    def reserve(self, width: int) -> None:
        """Make room for a step of `width` tokens."""
        self._resize(*self._capacities(max(self._lengths) + width, width), width)

    def advance(self, width: int, recurrent_inputs: RecurrentInputs) -> None:
        self._lengths = tuple(length + width for length in self._lengths)
        if self._mark:
            self._mark.steps.append(recurrent_inputs)

    def mark(self) -> None:
        """Let recurrent layers go back as far as here, in the next `rewind`. For one row."""
        states = {n: layer.arrays for n, layer in enumerate(self.layers) if not layer.reach}
        self._mark = _Mark(self._lengths[0], states, []) if states else None

    def can_rewind(self, to: int) -> bool:
        """Whether a cache of one row can forget all but its first `to` tokens."""
        (length,), (dropped,) = self._lengths, self._dropped
        has_window = not dropped or to + 1 - self._window >= dropped
        has_state = self.reach > 0 or to >= (self._mark.length if self._mark else length)
        return has_window and has_state

    def rewind(self, to: int) -> None:
        if (mark := self._mark) and to < self._lengths[0]:
            for index, earlier in mark.states.items():
                inputs = mx.concatenate([step[index] for step in mark.steps], axis=1)
                self.layers[index].replay(earlier, inputs[:, : to - mark.length])
        self._lengths, self._mark = (to,), None

    def trim(self, lengths: Sequence[int]) -> None:
        """Forget the padding that ended each row's last step. A recurrent state cannot."""
        self._lengths = tuple(lengths)

    def checkpoint(self) -> Self:
        """Just the layers that could not be rewound to here later on. For one row."""
        saved = self.select([0])
        saved.layers = [one if one.reach < math.inf else LayerCache() for one in saved.layers]
        return saved

    def restore(self, checkpoint: Self) -> None:
        pairs = zip(self.layers, checkpoint.layers, strict=True)
        self.layers = [copy.copy(saved) if own.reach < math.inf else own for own, saved in pairs]
        self._lengths, self._dropped = checkpoint._lengths, checkpoint._dropped

    def park(self, rows: Sequence[int]) -> None:
        """Empties rows that only pad the batch, so that they never make the cache grow."""
        self._lengths, self._dropped = (
            tuple(0 if row in rows else count for row, count in enumerate(counts))
            for counts in (self._lengths, self._dropped)
        )

    def select(self, rows: Sequence[int]) -> Self:
        """A cache of these rows, which may repeat."""
        chosen = self._with_counts_of(rows)
        if list(rows) != list(range(len(self._lengths))):
            index = mx.array(list(rows))
            for layer in chosen.layers:
                layer.arrays = tuple(_rows_of(array, rows, index) for array in layer.arrays)
        return chosen

    def row(self, row: int, most_tokens: int | None = None) -> Self:
        """One row, in buffers no longer than it needs. Rewind it next, to `most_tokens`."""
        alone = self._with_counts_of([row])
        capacity = capacity_for((most_tokens or alone._lengths[0]) + 1)
        for layer in alone.layers:
            tokens = (slice(None), slice(capacity)) if layer.reach == math.inf else ()
            layer.arrays = tuple(_part_of(x, (slice(row, row + 1), *tokens)) for x in layer.arrays)
        return alone

    def _with_counts_of(self, rows: Sequence[int]) -> Self:
        other = type(self)([copy.copy(layer) for layer in self.layers])
        other._lengths = tuple(self._lengths[row] for row in rows)
        other._dropped = tuple(self._dropped[row] for row in rows)
        return other

    def forked(self, rows: int, width: int) -> Self:
        """Copies of a cache's one row, with room for just one step of `width` tokens."""
        alone, tokens = self.select([0]), self._lengths[0] + width
        alone._resize(tokens, min(tokens, self._capacities(tokens, width)[1]), width)
        return alone.select([0] * rows)

    def put(self, rows: Sequence[int], other: Self) -> None:
        """Replace these rows by another cache's, in place. Only what those hold is written."""
        capacities = self._capacities(max(self._lengths + other._lengths) + 1, 1)
        whole, windowed = (min(size, max(1, *other._lengths)) for size in capacities)
        self._resize(*capacities, 1)
        other._resize(None, windowed, 0)
        index = mx.array(list(rows)) if rows[1:] else slice(rows[0], rows[0] + 1)
        for layer, new in zip(self.layers, other.layers, strict=True):
            layer.arrays = tuple(map(mx.array, layer.arrays))  # Another cache may hold the old.
            for array, source in zip(layer.arrays, new.arrays, strict=True):
                held = source[:, :, :whole] if layer.reach == math.inf else source
                array[(index, *map(slice, held.shape[1:]))] = held
        self._lengths = _replaced(self._lengths, rows, other._lengths)
        self._dropped = _replaced(self._dropped, rows, other._dropped)

    def _capacities(self, tokens: int, width: int) -> tuple[int, int]:
        """Of the full and of the windowed layers, for a step that ends at `tokens`."""
        most = round_up(self._window + _WINDOW_REACH + max(width, _WINDOW_ROOM), 128)
        return capacity_for(tokens), min(capacity_for(tokens), most)

    def _resize(self, whole: int | None, windowed: int, width: int) -> None:
        dropped: list[int] = []
        if (held := self.in_window) and max(held) + width > windowed:
            dropped = [max(count - self._window - _WINDOW_REACH, 0) for count in held]
            self._dropped = tuple(map(sum, zip(self._dropped, dropped, strict=True)))
        for layer in self.layers:
            if layer.window:
                layer.resize(windowed, dropped)
            elif whole is not None:
                layer.resize(whole)


def _rows_of(array: mx.array, rows: Sequence[int], index: mx.array) -> mx.array:
    if array.nbytes < _LARGE_ROW_BYTES * len(array):
        return array[index]
    if len(rows) == 1:
        return _part_of(array, (slice(rows[0], rows[0] + 1),))
    return mx.concatenate([array[row : row + 1] for row in rows])


def _part_of(array: mx.array, part: tuple[slice, ...]) -> mx.array:
    """A copy, since a view would hold on to all of the array."""
    view = array[part]
    return array if view.shape == array.shape else mx.contiguous(view)


def _replaced(counts: Sequence[int], rows: Sequence[int], new: Sequence[int]) -> tuple[int, ...]:
    by_row = dict(zip(rows, new, strict=True))
    return tuple(by_row.get(row, count) for row, count in enumerate(counts))


def _resized(array: mx.array, capacity: int, dropped: Sequence[int]) -> mx.array:
    if any(dropped):
        slots = mx.array(list(dropped))[:, None] + mx.arange(capacity)
        slots = mx.minimum(slots, array.shape[2] - 1)
        return mx.take_along_axis(array, slots[:, None, :, None], axis=2)
    if (missing := capacity - array.shape[2]) > 0:
        return mx.pad(array, [(0, 0), (0, 0), (0, missing), (0, 0)])
    return mx.contiguous(array[:, :, :capacity])
