"""A removed token's logit is -inf, and every other logit stays finite."""

import math

import torch
from torch import Tensor

REMOVED = -math.inf
# Logits are clamped to this size, because an overflow to -inf would remove a token and one to +inf would give NaN.
LARGEST = 3.4e38


def saturated(after: Tensor, before: Tensor) -> Tensor:
    """`after` clamped to finite values, except that an infinite value of `before` is kept. Overwrites `after`."""
    return after.clamp_(-LARGEST, LARGEST).where(before.abs() != torch.inf, before)
