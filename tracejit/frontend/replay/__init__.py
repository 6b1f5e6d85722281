"""What a cached call does in Python, round its program: guards, results and effects."""
