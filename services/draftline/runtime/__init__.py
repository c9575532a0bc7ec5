"""Model loading, the paged KV cache, the packed forward pass and sampling, for drafter and verifier alike."""
