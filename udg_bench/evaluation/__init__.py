"""Scoring an encoder. Nothing here knows which method made it."""
