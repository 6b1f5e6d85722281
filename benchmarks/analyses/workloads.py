"""The table of analyses. Importing it needs SciPy, pandas and scikit-learn."""

from benchmarks.analyses import astronomy, earth, health, laboratory

WORKLOADS = [analysis for field in (astronomy, earth, health, laboratory) for analysis in field.ANALYSES]
SMALL = [analysis.small() for analysis in WORKLOADS]
