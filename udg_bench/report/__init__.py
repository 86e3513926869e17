"""Tables, derived from records alone."""
