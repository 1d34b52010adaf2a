"""Sources to records, to tokens and masks, to a cache, to the batch of any step."""
