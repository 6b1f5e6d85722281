"""The `tracejit` command and `tracejit.benchmark`."""
