"""Seeded programs with Python state, compared with plain Python. `python -m tests.stateful_programs` makes a long run.

A program is the text of a script. It builds some state, defines `step` under the decorator `entry`, and calls it
several times with changes in between. It is run twice: with `entry` doing nothing, and with `tracejit.compile`.

State is nested from the kinds (see `kind`) that `values`, `containers`, `objects` and `libraries` list. A new feature
is one row there, and `generate` combines it with all the others. `snapshot` describes all that a script can reach,
`compare` makes the two runs, and `shrink` shortens a program that differs.
"""
