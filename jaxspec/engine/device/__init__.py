"""Sets the device up, owns its state, and compiles and launches the steps."""
