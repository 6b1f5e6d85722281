"""The forms of a program, as plain data: the SSA graph, kernels in the loop IR, plans and executables."""
