"""Arrays whose lengths vary within a region, such as `x[:i]` in a rolled loop.

Each is a tracer without a shape or storage, and a `Padded`: an array of a shape that bounds it, and a traced length for
some of its axes. Functions that know of this work on the whole bound. Any other code reaches for the shape, which is
refused, unless the array comes from a slice such as `x[i : i + 8]`. That is tested to have all eight elements.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from tracejit.frontend.core.regions import Region
from tracejit.frontend.core.trace import current_trace, refuse
from tracejit.frontend.core.trace_state import both
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.core.views import Span
from tracejit.frontend.operands import as_value, shape_of
from tracejit.ir import ops
from tracejit.ir.equality import are_same
from tracejit.ir.graph import INT64, Value
from tracejit.ir.ops.prefixes import within


class Limit(NamedTuple):
    """How many elements of an axis count."""

    length: Value
    is_nominal: bool  # all of them do, unless a slice has run over an end


@dataclass(eq=False)
class Padded:
    """The state of a tracer whose lengths vary."""

    full: Any  # a tracer of the bounding shape. For a slice it is a view, which is never written beyond the limits
    limits: dict[int, Limit]  # by axis. Each such axis of `full` has at least two elements
    region: Region | None = field(default_factory=lambda: current_trace().region)

    @property
    def chosen(self) -> Value:
        """The mask of the elements that count."""
        return within({axis: limit.length for axis, limit in self.limits.items()}, self.full.shape)

    def filled(self, number: Any = 1) -> Any:
        """Return a copy of the full array, with `number` for the padding.

        Ones keep NaN and derivatives from passing through it, and are in range as exponents and divisors.
        """
        value, chosen = self.full.read(), self.chosen
        if value.op == ops.Map("where") and are_same(value.operands[0], chosen):
            value = value.operands[1]
        return Tracer.holding(ops.where(chosen, value, number), self.full.element_strides)

    def traced_shape(self) -> tuple[Any, ...]:
        lengths = {axis: Tracer.holding(limit.length, (), int) for axis, limit in self.limits.items()}
        return tuple(lengths.get(axis, extent) for axis, extent in enumerate(self.full.shape))

    def settle(self, tracer: Tracer) -> None:
        """Make `tracer` an ordinary array, and test that it has no padding."""
        region, full = self.region, self.full
        if region is None or not region.is_open or not all(limit.is_nominal for limit in self.limits.values()):
            self.refuse()
        for axis, limit in self.limits.items():  # in the region that made it, since it stays settled after a branch
            region.holds = both(region.holds, ops.apply("equal", limit.length, full.shape[axis]))
        part = full.part
        tracer.become(
            full.viewed(part._replace(lengths=()), full.shape, full.element_strides) if part.lengths else full
        )

    def refuse(self) -> NoReturn:
        """Refuse what needs a fixed shape, and blame the innermost loop that makes a length vary."""
        trace, lengths = current_trace(), [limit.length for limit in self.limits.values()]
        region = next((each for each in trace.open_regions() if any(map(each.varies, lengths))), self.region)
        assert region is not None
        trace.loops.blame(region.source)
        refuse(f"this needs an array of one shape, but inside `{region.name}` a slice's length varies. {region.advice}")


def is_padded(x: Any) -> bool:
    return type(x) is Tracer and type(x.selection) is Padded


def limits_of(x: Any) -> dict[int, Limit]:
    return x.selection.limits if is_padded(x) else {}


def full_of(x: Any) -> Any:
    return x.selection.full if is_padded(x) else x


def filled(x: Any, number: Any = 1) -> Any:
    return x.selection.filled(number) if is_padded(x) else x


def limited(full: Any, limits: Mapping[int, Limit]) -> Any:
    """Return the array that is `full` within these limits, and shares its memory."""
    return Tracer.selecting(Padded(full, dict(limits))) if limits else full


def computed(full: Any, limits: Mapping[int, Limit]) -> Any:
    """Return a new array that has the contents of `full` within these limits."""
    return limited(filled(limited(full, limits)), limits)


def spanned(x: Any, spans: Mapping[int, Span]) -> Any:
    """Return the view that has these spans of some axes, and the whole of the others."""
    full, limits = full_of(x), {axis: limit for axis, limit in limits_of(x).items() if axis not in spans}
    part, strides = full.part.indexed([spans.get(axis, slice(None)) for axis in range(x.ndim)], full.element_strides)
    limits |= {axis: Limit(span.length, span.is_nominal) for axis, span in spans.items() if span.length is not None}
    return limited(full.viewed(part, part.shape, strides), limits)


def trailing(x: Any) -> range:
    """Return the labels with which the axes of an operand meet those of others when they are broadcast."""
    return range(-len(shape_of(full_of(x))), 0)


def aligned(
    operands: Sequence[Any], labels: Sequence[Sequence[Hashable]], may_stretch: Sequence[bool]
) -> tuple[list[Any], dict[Any, Limit]]:
    """Test that the axes with one label have one length. Return views in which they have one bound too, and the limits.

    In an operand that `may_stretch`, an axis that always has one element is left to be broadcast. One that has one
    element in some iterations fails the test.
    """
    trace, limits = current_trace(), {}
    spans: list[dict[int, Span]] = [{} for _ in operands]
    for label in dict.fromkeys(own[axis] for x, own in zip(operands, labels) for axis in limits_of(x)):
        axes = [(n, own.index(label)) for n, own in enumerate(labels) if label in own]
        extents = {(n, axis): shape_of(full_of(operands[n]))[axis] for n, axis in axes}
        varying = {(n, axis): limits_of(operands[n])[axis] for n, axis in axes if axis in limits_of(operands[n])}
        fixed = [extents[at] for at in axes if at not in varying and not (may_stretch[at[0]] and extents[at] == 1)]
        tightest = min(varying, key=extents.__getitem__)
        count, limit = (fixed[0], None) if fixed else (extents[tightest], varying[tightest])
        if not 0 < count <= extents[tightest]:
            operands[tightest[0]].selection.refuse()
        length = limit.length if limit else as_value(count, INT64)
        for (n, axis), own in varying.items():
            if not (is_equal := are_same(own.length, length)):
                trace.expect(ops.apply("equal", own.length, length))
            if not (limit and is_equal and extents[n, axis] == count):
                spans[n][axis] = Span(as_value(0, INT64), 1, count, *limit or ())
        if limit:
            limits[label] = limit
    return [spanned(x, own) if own else x for x, own in zip(operands, spans)], limits
