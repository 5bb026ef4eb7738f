"""Comparisons of methods, their statistics, and the paper's experiments."""
