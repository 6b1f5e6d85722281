"""The report of what a call compiles to.

`steps`, `flow`, `reasons`, `memory`, `promotions` and `guards` find the facts. `text` and `page` only present them.
"""

from tracejit.explain.report import Report, explain
from tracejit.explain.steps import KernelReport, StepReport, describe_steps

__all__ = ["KernelReport", "Report", "StepReport", "describe_steps", "explain"]
