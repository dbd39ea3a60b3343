"""Gets a network's config and weights from the Hugging Face hub or a folder, or makes random weights."""
