"""Tools that look inside a compiled call: `debug_nans` and `profile`."""
