"""The ways to guess the next tokens. Other packages import only `base`, `needs` and `methods`."""
