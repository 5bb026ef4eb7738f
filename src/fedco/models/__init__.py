"""Stock `torch.nn` models, and the one way in which the engine calls them."""
