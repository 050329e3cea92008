"""fedrun model=custom model._target_=nets.Tiny +model.hidden=64"""

import math

from torch import Tensor, nn


class Tiny(nn.Module):
    def __init__(self, input_shape: tuple[int, ...], outputs: int, hidden: int = 32):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Flatten(),
            nn.Linear(math.prod(input_shape), hidden),
            nn.Tanh(),
            nn.Dropout(0.1),
            nn.Linear(hidden, outputs),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)  # logits
