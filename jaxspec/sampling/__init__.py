"""From logits to tokens, on the device: per-request options, noise and the verification of drafts."""
