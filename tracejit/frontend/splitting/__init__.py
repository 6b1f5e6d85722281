"""The syntax of graph breaks: a function as pieces to compile, and steps for Python to run between them."""
