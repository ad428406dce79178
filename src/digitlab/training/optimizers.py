"""Optimizers whose learning rate is a device tensor, so that a CUDA graph can follow a schedule.

They call torch's fused functional updates, because `torch.optim`'s classes import `torch._dynamo`, which takes longer
than training the `sprint` recipe.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Protocol

import torch
from torch import nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from digitlab.config.network_recipe import NetworkRecipe
from digitlab.training.muon import Muon, group_by_size


class Optimizer(Protocol):
    weights: list[nn.Parameter]

    def step(self, lr_multiplier: torch.Tensor, overflow: torch.Tensor | None = None) -> None:
        """Steps at `lr_multiplier` times the peak learning rate. A no-op if the boolean scalar `overflow` is true."""

    def get_state_tensors(self) -> list[torch.Tensor]:
        """The tensors, other than `weights`, that a resume checkpoint saves and restores in place."""


class Adam:
    def __init__(self, weights: list[nn.Parameter], recipe: NetworkRecipe) -> None:
        self.weights, self._recipe = weights, recipe
        self._states = [
            (weight, torch.zeros_like(weight), torch.zeros_like(weight), weight.new_zeros(())) for weight in weights
        ]

    def get_state_tensors(self) -> list[torch.Tensor]:
        return [tensor for _, *tensors in self._states for tensor in tensors]

    @torch.no_grad()
    def step(self, lr_multiplier: torch.Tensor, overflow: torch.Tensor | None = None) -> None:
        recipe = self._recipe
        active_states = [(state[0].grad, *state) for state in self._states if state[0].grad is not None]
        if not active_states:
            return
        gradients, weights, exp_avgs, exp_avg_sqs, step_counts = map(list, zip(*active_states, strict=True))
        # Runs with Muon take only a few hundred steps, so the moving averages need shorter horizons.
        beta1, beta2 = (0.8, 0.95) if recipe.optimizer == "muon" else (0.9, 0.999)
        adam(
            *(weights, gradients, exp_avgs, exp_avg_sqs, [], step_counts),
            lr=lr_multiplier * recipe.learning_rate,
            beta1=beta1,
            beta2=beta2,
            eps=1e-8,
            weight_decay=recipe.weight_decay,
            decoupled_weight_decay=recipe.optimizer != "adam",
            fused=True,
            found_inf=None if overflow is None else overflow.float(),
            amsgrad=False,
            maximize=False,
        )


class Sgd:
    def __init__(self, weights: list[nn.Parameter], recipe: NetworkRecipe) -> None:
        self.weights, self._recipe = weights, recipe
        self._states = [(weight, torch.zeros_like(weight)) for weight in weights]

    def get_state_tensors(self) -> list[torch.Tensor]:
        return [velocity for _, velocity in self._states]

    @torch.no_grad()
    def step(self, lr_multiplier: torch.Tensor, overflow: torch.Tensor | None = None) -> None:
        recipe = self._recipe
        active_states = [(state[0].grad, *state) for state in self._states if state[0].grad is not None]
        gradients, weights, velocities = map(list, zip(*active_states, strict=True))
        sgd(
            *(weights, gradients, velocities if recipe.momentum else [None] * len(weights)),
            lr=lr_multiplier * recipe.learning_rate,
            momentum=recipe.momentum,
            weight_decay=recipe.weight_decay,
            fused=True,
            found_inf=None if overflow is None else overflow.float(),
            dampening=0,
            nesterov=False,
            maximize=False,
        )


def build_optimizers(
    network: nn.Module, head: nn.Module | None, recipe: NetworkRecipe, dtype: torch.dtype
) -> list[Optimizer]:
    is_custom = bool(recipe.made_by)
    hidden_weights = _find_hidden_weights(network, head, is_custom) if recipe.optimizer == "muon" else []
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    remaining = [parameter for parameter in trainable if not any(parameter is weight for weight in hidden_weights)]
    muon_optimizers = [
        Muon(group, recipe.muon_rate, recipe.momentum, dtype, is_custom) for group in group_by_size(hidden_weights)
    ]
    # Layer-wise learning rate decay: a network may map parameters to multipliers in `lr_scales`.
    lr_scales, groups = getattr(network, "lr_scales", {}), defaultdict(list)
    for parameter in remaining:
        groups[lr_scales.get(parameter, 1)].append(parameter)
    optimizer_class = Sgd if recipe.optimizer == "sgd" else Adam
    scaled_optimizers = [
        optimizer_class(group, replace(recipe, learning_rate=recipe.learning_rate * scale))
        for scale, group in groups.items()
    ]
    return [*scaled_optimizers, *muon_optimizers]


def _find_hidden_weights(network: nn.Module, head: nn.Module | None, is_custom: bool) -> list[nn.Parameter]:
    """The weights for Muon: all but the head's. A zero-initialized one cannot be renormalized, so Adam updates it."""
    layer_types = nn.Linear | nn.Conv1d | nn.Conv2d | nn.ConvTranspose2d | nn.MultiheadAttention | nn.RNNBase
    layers = [module for module in network.modules() if isinstance(module, layer_types) and module is not head]
    weights = dict.fromkeys(weight for layer in layers for weight in layer.parameters(recurse=False))
    return [
        weight for weight in weights if weight.requires_grad and weight.ndim > 1 and (not is_custom or weight.any())
    ]
