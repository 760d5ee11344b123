"""The passes over collectives, which only a graph that has some imports."""
