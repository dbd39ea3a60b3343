"""How a model describes its weights, its caches and its input to the engine."""
