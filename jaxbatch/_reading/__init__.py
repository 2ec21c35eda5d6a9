"""What a source is, and what all sources share: spans, the chunk cache, padding and collation."""
