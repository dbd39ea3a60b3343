"""How a model describes its weights, its caches and its input. The engine reads these descriptions and nothing else."""
