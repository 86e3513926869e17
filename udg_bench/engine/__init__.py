"""The device, the process group, optimizers and the one training loop."""
