"""Datasets, splits, label subsets, the decoded-image cache, sampling and augmentation."""
