"""The two intermediate representations: the SSA graph and the loop IR."""
