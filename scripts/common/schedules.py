"""The learning rates of the short fits, which do not run on Trainer."""

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR


def triangle_schedule(optimizer: Optimizer, warm_up: int, steps: int) -> LambdaLR:
    """The lower of a rise and a fall that both begin at the first step.

    transformers' linear schedule differs: its first rate is 0, and its fall begins only after the warm-up.
    """
    return LambdaLR(optimizer, lambda step: min((step + 1) / warm_up, 1 - step / steps))
