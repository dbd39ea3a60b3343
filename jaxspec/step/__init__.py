"""The functions that run on the device. Each takes the state and a plan from the host, and never waits for the host."""
