"""The form of the tables that programs are built from.

Code in them is a template. These placeholders are filled in afresh at each occurrence:

    $it         the object in question              $n    a small float constant
    $item       a value of the kind that it holds   $v    a number: constant, traced, or read from other state
    $id         a suffix that makes a name unique   $y    an array of three numbers, likewise
    <<a|b|c>>   one of these                        $i    0, 1 or 2: constant, or an argument

A field of forms has one on each line. A line that starts with `?` is unusual code, and is chosen less often.
"""

from dataclasses import dataclass

COMMON, OCCASIONAL, UNUSUAL, RARE = 1.0, 0.3, 0.15, 0.08


@dataclass(frozen=True)
class Kind:
    """A kind of object, and what code may do to one. If it has `gets`, it holds an item of another kind."""

    name: str
    weight: float
    makes: str  # expressions that make one. They may differ in type, but must all suit the forms below
    define: str = ""  # top-level code that they need
    gets: str = ""  # expressions for its item
    sets: str = ""  # statements that replace its item
    reads: str = ""  # expressions that give a number
    facts: str = ""  # expressions that give anything else
    writes: str = ""  # statements that change it, for the function or its caller
    changes: str = ""  # statements for the caller alone
    around: str = ""  # context managers for the caller to put around a call
    holds: str | None = None  # the name of its item's kind, if it cannot hold every kind
    is_data: bool = True  # False if ordinary code makes one only while it sets up, as it does a class or a module


def weights_of(forms):
    """Each form, and how often it is chosen."""
    lines = [line.strip() for line in forms.splitlines() if line.strip()]
    return {line.removeprefix("? "): UNUSUAL if line.startswith("?") else COMMON for line in lines}


def choose(rng, weights):
    return rng.choices([*weights], [*weights.values()])[0]
