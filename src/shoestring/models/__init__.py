"""Two research models, H3 and the chunked model, each written as a transformers model."""
