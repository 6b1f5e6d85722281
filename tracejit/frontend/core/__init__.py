"""The trace, and the stand-ins for arrays and numbers that record into it."""
