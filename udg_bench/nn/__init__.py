"""Networks, losses and augmentations that the methods share."""
