"""The ways to guess the next tokens. Other packages know them only through `Drafter` and `DrafterNeeds`."""
