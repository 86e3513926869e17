"""The device, optimisers and the one training loop."""
