"""Reads a report as a person or a browser would."""

import re
from dataclasses import dataclass, field
from html.parser import HTMLParser

TAGS = set(
    "html head meta title style body main section nav div span p a b h1 h2 code pre dl dt dd ul li table thead tbody "
    "tr th td details summary figure svg g rect path text".split()
)


@dataclass
class Element:
    tag: str
    attributes: dict
    children: list = field(default_factory=list)

    @property
    def text(self):
        return "".join(child if isinstance(child, str) else child.text for child in self.children)

    def all(self, tag=None, named=None):
        """Its descendants with that tag and that class."""
        found = []
        for child in self.children:
            if isinstance(child, Element):
                classes = child.attributes.get("class", "").split()
                found += [child] * (tag in (None, child.tag) and (named is None or f"tj-{named}" in classes))
                found += child.all(tag, named)
        return found


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("", {})]

    def handle_starttag(self, tag, attributes):
        self.open[-1].children.append(element := Element(tag, dict(attributes)))
        self.open += [element] * (tag != "meta")

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)

    def handle_comment(self, data):
        raise AssertionError(data)


def parse(text):
    """It must be well formed, use only our own tags, and link only to its own ids."""
    parser = Parser()
    parser.feed(text)
    (root,) = parser.open
    elements = root.all()
    ids = [element.attributes["id"] for element in elements if "id" in element.attributes]
    assert {element.tag for element in elements} <= TAGS and len(ids) == len(set(ids))
    assert {e.attributes["href"] for e in elements if "href" in e.attributes} <= {f"#{each}" for each in ids}
    assert not [name for element in elements for name in element.attributes if name.startswith(("on", "src"))]
    assert not re.search(r"url\(|@import|@font-face", root.all("style")[0].text)
    return root


def flat(report):
    """Its text on one line, however that was wrapped."""
    return " ".join(str(report).split())
