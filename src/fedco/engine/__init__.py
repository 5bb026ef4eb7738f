"""One local training loop, one round loop, and the run folder. They know no method by name."""
