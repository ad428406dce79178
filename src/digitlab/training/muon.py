"""The Muon optimizer (Jordan et al., 2024): Nesterov momentum with orthogonalized updates, also for filters."""

import torch
from torch import nn

_A, _B, _C = 3.4445, -4.775, 2.0315  # Jordan's coefficients
_ITERATIONS = 3
_EPSILON = 1e-14  # added to a squared norm
# The most multiplications that padding may add to a layer to batch it with others: about one operation's overhead.
MAX_PADDING_FLOPS = {"cpu": 64**3, "cuda": 512**3}


class Muon:
    """Updates layers of similar size as one batch. `torch.optim.Muon` takes only matrices, one at a time.

    Weights are renormalized at each step instead of decayed, as in cifar10-airbench, so that one learning rate works
    for layers of every size.
    """

    def __init__(
        self, weights: list[nn.Parameter], learning_rate: float, momentum: float, dtype: torch.dtype, keeps_norms: bool
    ) -> None:
        """With `keeps_norms`, each weight is renormalized to its initial norm, which a custom network may depend on."""
        self.weights, self._momentum = weights, momentum
        self._matrices = [_view_as_matrix(weight.detach()) for weight in weights]
        self._velocities = [torch.zeros_like(matrix) for matrix in self._matrices]
        default_norms = weights[0].new_tensor([len(weight) ** 0.5 for weight in weights])
        self._norms = torch.stack(torch._foreach_norm(self._matrices)) if keeps_norms else default_norms
        self._learning_rates = (learning_rate * self._norms / default_norms).view(-1, 1, 1)
        gram_sizes = [len(matrix) for matrix in self._matrices]
        self._grams = weights[0].new_zeros(len(gram_sizes), max(gram_sizes), max(gram_sizes), dtype=dtype)
        self._blocks = [gram[:size, :size] for gram, size in zip(self._grams, gram_sizes, strict=True)]

    def get_state_tensors(self) -> list[torch.Tensor]:
        return [*self._velocities, self._norms, self._learning_rates]

    @torch.no_grad()
    def step(self, lr_multiplier: torch.Tensor, overflow: torch.Tensor | None = None) -> None:
        updates = [
            _view_as_matrix(torch.zeros_like(weight) if weight.grad is None else weight.grad) for weight in self.weights
        ]
        if overflow is not None:  # a gradient equal to the velocity leaves the velocity unchanged
            updates = [torch.where(overflow, *pair) for pair in zip(self._velocities, updates, strict=True)]
            lr_multiplier = lr_multiplier.masked_fill(overflow, 0)
        torch._foreach_lerp_(self._velocities, updates, 1 - self._momentum)
        torch._foreach_lerp_(updates, self._velocities, self._momentum)
        changes = self._orthogonalize_updates(updates, self._learning_rates * lr_multiplier)
        norm_ratios = self._norms / torch.stack(torch._foreach_norm(self._matrices))
        if overflow is not None:
            norm_ratios.masked_fill_(overflow, 1)
        torch._foreach_mul_(self._matrices, norm_ratios.unbind())
        torch._foreach_sub_(self._matrices, changes)

    def _orthogonalize_updates(self, updates: list[torch.Tensor], learning_rates: torch.Tensor) -> list[torch.Tensor]:
        """Returns each update with its singular values near its learning rate."""
        # fp16 lacks the range for a squared gradient or a small learning rate, so it gets only unit-norm matrices.
        is_fp16 = self._grams.dtype == torch.float16
        if is_fp16:
            inverse_norms = torch.stack(torch._foreach_norm(updates)).square_().add_(_EPSILON).rsqrt_()
            torch._foreach_mul_(updates, inverse_norms.unbind())
        updates = [update.to(self._grams.dtype) for update in updates]
        for update, block in zip(updates, self._blocks, strict=True):
            torch.mm(update, update.T, out=block)
        orthogonalizers = (
            _iterate_newton_schulz(self._grams)
            if is_fp16
            else compute_orthogonalizers(self._grams).mul_(learning_rates)
        )
        changes = [
            orthogonalizer[: len(update), : len(update)] @ update
            for orthogonalizer, update in zip(orthogonalizers, updates, strict=True)
        ]
        if is_fp16:  # the product is fp32, because `learning_rate` has dimensions
            return [change * learning_rate for change, learning_rate in zip(changes, learning_rates, strict=True)]
        return changes


def compute_orthogonalizers(grams: torch.Tensor) -> torch.Tensor:
    """For each Gram matrix X @ X.T, returns the matrix whose product with X has singular values near 1.

    The Newton-Schulz iteration runs on the Gram matrix, which is smaller than X and unaffected by zero padding.
    """
    squared_norms = grams.diagonal(dim1=1, dim2=2).sum(1).add_(_EPSILON).view(-1, 1, 1)
    return _iterate_newton_schulz(grams / squared_norms).mul_(squared_norms.rsqrt_())


def _iterate_newton_schulz(grams: torch.Tensor) -> torch.Tensor:
    """`grams` must have traces of at most 1."""
    orthogonalizers = polynomial = _evaluate_polynomial(grams)
    for _ in range(_ITERATIONS - 1):
        grams = polynomial @ grams @ polynomial
        polynomial = _evaluate_polynomial(grams)
        orthogonalizers = polynomial @ orthogonalizers
    return orthogonalizers


def group_by_size(weights: list[nn.Parameter]) -> list[list[nn.Parameter]]:
    """Groups weights that are faster to update as one batch, padded to the largest, than separately."""
    groups: list[list[nn.Parameter]] = []
    for weight in sorted(weights, key=_get_gram_size, reverse=True):
        if groups and _get_gram_size(groups[-1][0]) ** 3 - _get_gram_size(weight) ** 3 <= MAX_PADDING_FLOPS.get(
            weight.device.type, 0
        ):
            groups[-1].append(weight)
        else:
            groups.append([weight])
    return groups


def _evaluate_polynomial(grams: torch.Tensor) -> torch.Tensor:
    polynomial = torch.baddbmm(grams, grams, grams, beta=_B, alpha=_C)
    polynomial.diagonal(dim1=1, dim2=2).add_(_A)
    return polynomial


def _get_gram_size(weight: torch.Tensor) -> int:
    return len(_view_as_matrix(weight))


def _view_as_matrix(weight: torch.Tensor) -> torch.Tensor:
    """A 2D view with no more rows than columns, for contiguous and channels-last weights."""
    matrix = (weight if weight.is_contiguous() else weight.movedim(1, -1)).view(len(weight), -1)
    return matrix.T if len(matrix) > matrix.shape[1] else matrix
