"""Models' configs and weights: from the Hugging Face hub, from a folder, or made up."""
