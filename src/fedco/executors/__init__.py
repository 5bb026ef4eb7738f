"""Executors move work to where it is done, and bring back its sum."""
