"""The jitted programs. Each takes the donated state and a plan from the host, and never waits for the host."""
