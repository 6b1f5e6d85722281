"""Side effects of a traced call: random draws, output, clocks and collectives."""
