"""Scoring an encoder, without knowing which method trained it."""
