"""Predicts the shapes of a library step's results on other calls, from runs on specimens or from earlier traces."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from tracejit.frontend.core.trace import current_trace
from tracejit.frontend.library.calls import BoundCall, Copied, Raised
from tracejit.frontend.library.extents import ANY, FROM_DATA, Item, Sample, evaluate, guess
from tracejit.frontend.library.linalg import singular_triples
from tracejit.frontend.library.patterns import Leaf
from tracejit.frontend.library.trials import Trial, try_on_specimens
from tracejit.ir.assumptions import has_symbols
from tracejit.ir.graph import ArrayType, Shape, has_sizes
from tracejit.ir.sizes import Size, value_of
from tracejit.ir.specialize import sizes_in, specialized
from tracejit.ir.stages import DataSize

Place = tuple[int, int]  # a result, and an axis of it

# Two values for each symbolic size. No formula of one size gives what another formula of any does, in both rows.
_PROBES = ((11, 13, 17, 19, 23), (4, 7, 5, 9, 3))
_RANK = "min(item0.shape[-2], item0.shape[-1])"
_MOST_SAMPLES = 8


class Prediction(NamedTuple):
    """The formula for each extent that is not simply what the trial showed."""

    formulas: Mapping[Place, str]
    twins: Mapping[Place, Place] = {}  # of those that come from the data: an earlier one that has always been equal


def axis_order(strides: Shape) -> Shape:
    """Return the axes of a dense array from outermost to innermost."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -value_of(strides[axis])))


def _places(trial: Trial) -> list[Place]:
    return [(leaf.number, axis) for leaf in trial.leaves for axis in range(len(leaf.type.shape))]


def _sample(items: Sequence[Item], trial: Trial) -> Sample:
    return Sample(tuple(items), tuple(leaf.type.shape for leaf in trial.leaves))


def on_specimens(name: str, call: BoundCall, layouts: tuple[Copied, ...], items: Sequence[Item]) -> Trial:
    """Return the trial of a call on zeros of these constant sizes."""
    given = tuple(leaf.type if item is None else item for leaf, item in zip(call.leaves, items))
    return try_on_specimens(name, call, layouts, given)


def probe(
    name: str, call: BoundCall, layouts: tuple[Copied, ...], items: Sequence[Item]
) -> tuple[Trial, Prediction] | None:
    """Return the outcome of a call that suits any sizes from 2 on, and whose shapes follow from them by simple rules.

    It is None if the call needs two sizes to be equal that are so only by chance.
    """
    sizes, samples = sizes_in(items), []
    if len(sizes) > len(_PROBES[0]) or not all(size >= 2 for size in sizes):
        return None
    for row in _PROBES:
        fixed = specialized(tuple(items), dict(zip(sizes, row)).__getitem__)
        if isinstance((trial := on_specimens(name, call, layouts, fixed)).outcome, Raised):
            return None
        samples.append(_sample(fixed, trial))
    formulas = {}
    if call.function is singular_triples:  # which small specimens cannot show
        last = len(trial.leaves[1].type.shape) - 1
        formulas = dict.fromkeys([(0, last + 1), (1, last), (2, last)], _RANK)
    for place in _places(trial):
        if (formula := formulas.get(place) or guess(samples, items, *place)) is None:
            return None
        formulas[place] = formula
    return trial, Prediction(formulas)


def from_history(trial: Trial, items: Sequence[Item], options: Hashable, may_vary: bool) -> Prediction:
    """Return the formulas that fit this trial and those of earlier traces, for a step that checks its outcome.

    An extent that none fits comes from the data, if it `may_vary`. `options` has the step's constant arguments.
    """
    trace = current_trace()
    history, (source, run) = trace.lengths.history, trace.lengths.site()
    sample = _sample(specialized(items) if (is_symbolic := has_symbols() and has_sizes(items)) else items, trial)
    kinds = tuple(len(x.shape) if type(x) is ArrayType else type(x) for x in sample.items)
    samples = history.seen.setdefault((source, run, options, kinds, *map(len, sample.shapes)), [])
    samples[:] = [*[other for other in samples if other != sample][-_MOST_SAMPLES:], sample]
    if len(samples) == 1 and not is_symbolic and not history.varying:
        return Prediction({})
    formulas, twins = {}, {}
    for place in _places(trial):
        if (source, place) in history.varying or (formula := guess(samples, items, *place)) is None:
            history.varying.add((source, place))
            formula = FROM_DATA
        formulas[place] = formula
    unknown = [place for place, formula in formulas.items() if formula == FROM_DATA]
    if trace.region is not None and (unknown or len(samples) == 1):  # a wrong guess there would not lead to a new trace
        specialized(items, Size.pin)
        return Prediction({})
    firsts: dict[Shape, Place] = {}
    for result, axis in unknown:
        if not (may_vary and trace.lengths.may_define) or sample.shapes[result][axis] < 2:
            del formulas[result, axis]
        else:
            seen = tuple(each.shapes[result][axis] for each in samples)
            twins[result, axis] = firsts.setdefault(seen, (result, axis))
    return Prediction(formulas, twins)


class ResultShapes(NamedTuple):
    """The shapes of a step's results, as its routine and the graph have them."""

    leaves: list[Leaf]
    formulas: tuple[str, ...]
    types: tuple[ArrayType, ...]
    lengths: list[DataSize]  # that the step defines
    guards: list[str]  # on those


def results_of(trial: Trial, prediction: Prediction, items: Sequence[Item]) -> ResultShapes:
    """Apply a prediction to this call. Each extent that comes from the data gets a new symbol."""
    if not prediction.formulas:
        return ResultShapes(trial.leaves, (), tuple(leaf.type for leaf in trial.leaves), [], [])
    leaves, formulas, types, lengths, guards, symbols = [], [], [], [], [], {}
    for leaf in trial.leaves:
        own, shape = list(leaf.type.shape), list(leaf.type.shape)
        for axis, extent in enumerate(leaf.type.shape):
            if (formula := prediction.formulas.get(place := (leaf.number, axis))) is None:
                continue
            if formula == FROM_DATA:
                symbols[place] = symbol = current_trace().lengths.new_symbol(extent)
                lengths.append(DataSize(symbol.text, extent, *place))
                shape[axis] = symbols[prediction.twins[place]]
                guards += [] if shape[axis] is symbol else [f"{symbol} == {shape[axis]}"]
            else:
                shape[axis] = size if (size := evaluate(formula, items)) >= 2 else int(size)
            own[axis] = ANY if type(shape[axis]) is Size else shape[axis]
            formulas += [formula] if own[axis] == ANY else []
        leaves.append(leaf._replace(type=leaf.type.with_shape(own)))
        types.append(leaf.type.with_shape(shape))
    return ResultShapes(leaves, tuple(formulas), tuple(types), lengths, guards)
