"""The method interface in `base`, and one module per method."""
