"""Text in, batches out: reading, tokenizers, preparing, loading."""
