"""HTML that is escaped by construction: whatever is not `Markup` is text."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable
from typing import TypeAlias

from tracejit.errors import printable

Content: TypeAlias = "str | Iterable[Content] | None"

_QUOTED = re.compile(r"`([^`]+)`")


class Markup(str):
    """Text that is HTML already."""


def escaped(text: str) -> str:
    return html.escape("\n".join(map(printable, text.split("\n"))))


def joined(content: Content) -> Markup:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else Markup(escaped(content))
    return Markup("".join(map(joined, content or ())))


def tag(name: str, /, *content: Content, **attributes: object) -> Markup:
    """Return an HTML element.

    `name` may go on with classes, as in "div.card.wide". Those get a prefix that no notebook's styles select.
    """
    name, *classes = name.split(".")
    given = {
        "class": " ".join(f"tj-{each}" for each in classes if each) or None,
        **{k.replace("_", "-"): v for k, v in attributes.items()},
    }
    values = {key: round(value, 1) if isinstance(value, float) else value for key, value in given.items()}
    spelled = "".join(f' {key}="{escaped(str(value))}"' for key, value in values.items() if value is not None)
    return Markup(f"<{name}{spelled}>{joined(content)}</{name}>")


def prose(text: str) -> Markup:
    """Return text as HTML, with what stands between backticks as code."""
    return joined(tag("code", part) if number % 2 else part for number, part in enumerate(_QUOTED.split(text)))
