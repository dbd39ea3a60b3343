"""The ways to guess the next tokens. The step knows them only through `Drafter`."""
