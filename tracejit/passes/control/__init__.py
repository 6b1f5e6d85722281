"""What each pass does with loops and branches, which is mostly to apply itself to their bodies."""
