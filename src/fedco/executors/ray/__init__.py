"""A Ray cluster. Ray is imported only once a run asks for it."""
