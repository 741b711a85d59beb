"""Output heads, which map the last shared features to Q-values."""

import torch as th
from torch import nn

from sb3_dueling import td


def combine_streams(values: th.Tensor | float, advantages: th.Tensor, dueling: str) -> th.Tensor:
    """Return Q from V, (batch, 1), and A, (batch, actions)."""
    baselines = td.compute_advantage_baseline(advantages, td.DUELING_MODES.index(dueling))
    return td.compute_dueling_sum(values, advantages, baselines[:, None] if th.is_tensor(baselines) else baselines)


def center_advantages(advantages: th.Tensor, dueling: str) -> th.Tensor:
    return combine_streams(0.0, advantages, dueling)


class QuantileMean(nn.Module):
    """Averages the ``n_quantiles`` values that a stream's output layer returns for each output."""

    def __init__(self, n_quantiles: int) -> None:
        super().__init__()
        self.n_quantiles = n_quantiles

    def unflatten(self, outputs: th.Tensor) -> th.Tensor:
        """(batch, quantiles * outputs) -> (batch, quantiles, outputs)"""
        return outputs.unflatten(1, (self.n_quantiles, -1))

    def forward(self, outputs: th.Tensor) -> th.Tensor:
        return self.unflatten(outputs).mean(1)


def run_stream(stream: nn.Module, features: th.Tensor, return_quantiles: bool = False) -> th.Tensor:
    """
    Run a stream's output layer in float32 even under autocast: bfloat16 would round a Q-value of 10 to steps of 0.06.

    :param return_quantiles: Whether to stop before the stream's ``QuantileMean``
    """
    device_type = features.device.type
    if type(stream) is not nn.Sequential or not (return_quantiles or th.is_autocast_enabled(device_type)):
        return stream(features).float()
    layers = list(stream)
    quantile_mean = layers[-1] if isinstance(layers[-1], QuantileMean) else None
    *hidden_layers, output_layer = layers if quantile_mean is None else layers[:-1]
    for layer in hidden_layers:
        features = layer(features)
    if type(output_layer) is DuelingHead:  # it calls this function for each of its streams
        return output_layer(features, return_quantiles=return_quantiles)
    with th.autocast(device_type, enabled=False):
        outputs = output_layer(features.float())
    if quantile_mean is not None:
        return quantile_mean.unflatten(outputs) if return_quantiles else quantile_mean(outputs)
    if return_quantiles:
        raise ValueError(f"`return_quantiles=True` needs a stream that ends in QuantileMean, not in {output_layer}.")
    return outputs


class DuelingHead(nn.Module):
    """Two parallel streams, whose outputs V and A are combined into Q."""

    def __init__(self, value: nn.Sequential, advantage: nn.Sequential, dueling: str) -> None:
        super().__init__()
        self.value = value
        self.advantage = advantage
        self.dueling = dueling

    def forward(self, features: th.Tensor, return_quantiles: bool = False) -> th.Tensor:
        values = run_stream(self.value, features, return_quantiles)
        advantages = run_stream(self.advantage, features, return_quantiles)
        if not return_quantiles:
            return combine_streams(values, advantages, self.dueling)
        # The baseline is that of the mean advantages, so that the mean of the quantiles is Q in every dueling mode.
        mean_advantages = advantages.mean(1)
        baselines = mean_advantages - center_advantages(mean_advantages, self.dueling)
        return values + advantages - baselines[:, None]
