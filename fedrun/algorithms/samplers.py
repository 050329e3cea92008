"""FedPA's two ways to draw samples from a client's posterior."""

import torch
from torch import Tensor

from fedrun import Clients


def draw_samples(clients: Clients, sampler: str, burn_in_epochs: int) -> tuple[Tensor, Tensor]:
    """Train for all epochs, and take a sample from each epoch after the burn-in.

    Under "iasg", a sample is the mean of an epoch's iterates (Mandt et al., JMLR 2017). Return the
    samples, [clients, ℓ, parameters], and which of them each client has reached, [clients, ℓ].
    """
    is_sgld = sampler == "sgld"
    weights = _langevin(clients, burn_in_epochs) if is_sgld else clients.train(burn_in_epochs)
    samples = weights.new_empty(len(weights), clients.epochs - burn_in_epochs, weights.shape[1])
    steps = [clients.steps]
    for sample in samples.unbind(1):
        sample.copy_(_langevin(clients, 1) if is_sgld else clients.train(1, average=True))
        steps.append(clients.steps)
    return samples, torch.cat(steps, 1).diff() > 0


def _langevin(clients: Clients, epochs: int) -> Tensor:
    """Run SGD with noise, and return its last iterate (SGLD; Welling and Teh, ICML 2011).

    A step of size η on the mean loss of n examples adds the noise N(0, 2η/n). Near a minimum
    with the curvature H, the samples have the covariance (nH)⁻¹.
    """
    # The step multiplies the correction by the learning rate, and η is that rate times loss_scale.
    std = (2 * clients.loss_scale / (clients.lr * clients.sizes.clamp(min=1))).sqrt()
    return clients.train(epochs, lambda _weights: clients.noise().mul_(std), momentum=False)
