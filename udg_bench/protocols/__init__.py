"""Protocols: the cells of a table, ablation grids and hyperparameter searches. Nothing here trains."""
