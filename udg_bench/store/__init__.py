"""The artifact cache and the result records."""
