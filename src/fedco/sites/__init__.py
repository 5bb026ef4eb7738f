"""A real federation: a coordinator with no data, and sites that dial it."""
