"""Makes a node of an imported model the place that errors and reports name."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tracejit.errors import Source, TraceError, model_node, printable

_OF_THE_DATA = (ValueError, TypeError, IndexError, ZeroDivisionError, OverflowError)


@contextmanager
def at_node(source: Source | None) -> Iterator[None]:
    """Enclose the tracing of one node. Without a source, it counts as a part of the node around it."""
    token = model_node.set(source := source or model_node.get())
    try:
        yield
    except _OF_THE_DATA as error:
        if source and "model_node" not in vars(error):
            vars(error)["model_node"] = source
            named = printable(f"{source.describe()}: {error}")
            if type(error) not in _OF_THE_DATA:  # whose text may not come from its arguments
                renamed = next(kind for kind in _OF_THE_DATA if isinstance(error, kind))(named)
                vars(renamed)["model_node"] = source
                raise renamed from error
            error.args = (named,)
        raise
    except KeyError as error:
        raise TraceError(f"{error} is not a setting that can be compiled.", source) from error
    except AttributeError as error:
        raise TraceError(f"it has an input of a kind that cannot be compiled ({error}).", source) from error
    finally:
        model_node.reset(token)
