"""Planners: from a protocol to the cells of its table. They train nothing."""
