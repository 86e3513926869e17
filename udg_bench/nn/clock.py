import torch
from torch import Tensor, nn


class Clock(nn.Module):
    """Counts training steps in a buffer, which checkpoints save and a loss can read without a device sync."""

    done: Tensor

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps = steps
        self.register_buffer("done", torch.zeros((), dtype=torch.long))

    def tick(self) -> None:
        self.done.add_(1)

    def reached(self, fraction: float) -> Tensor:
        """Return whether `fraction` of all steps are done."""
        return self.done >= round(fraction * self.steps)
