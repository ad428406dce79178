"""A trained network with its ONNX graph for inference and its serialized PyTorch weights."""

import copy
from functools import cached_property

import numpy as np
import torch
from torch import nn

from digitlab.config.hardware import Hardware
from digitlab.config.network_recipe import NetworkRecipe
from digitlab.data.shape import Shape
from digitlab.inference.onnx_graph import OnnxRunner
from digitlab.models.checkpoint import serialize_weights
from digitlab.models.network_onnx import export_network, export_tta_views
from digitlab.training.augmentation import Augmentation
from digitlab.training.device import disable_tf32

_CHECKED_ROW_COUNT = 64
_TOLERANCE = 1e-4


class ExportedNetwork:
    def __init__(
        self, network: nn.Module, recipe: NetworkRecipe, shape: Shape, polarity: str | None, seed: int
    ) -> None:
        self._network, self._recipe, self._shape, self._polarity = network, recipe, shape, polarity
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            self._grids = Augmentation(recipe, shape, torch.device("cpu")).sample_grids(recipe.tta).numpy()
        self.graph = export_network(network, recipe, shape, self._grids, polarity)

    @cached_property
    def weights(self) -> bytes:
        return serialize_weights(self._network)

    def score(self, images: np.ndarray, hardware: Hardware) -> np.ndarray:
        """The ONNX graph's probabilities, computed with PyTorch if `hardware` is a GPU."""
        if hardware.device == "cpu":
            return OnnxRunner(self.graph, hardware.threads)(images)
        return self.score_with_torch(images, hardware)

    def score_with_torch(self, images: np.ndarray, hardware: Hardware) -> np.ndarray:
        """Checks a sample and all near-ties against the ONNX graph, and uses the graph for all rows on a mismatch."""
        probabilities = self._predict_on_device(images, hardware)
        second_highest, highest = np.sort(probabilities)[:, -2:].T
        is_checked = highest - second_highest < 10 * _TOLERANCE
        is_checked[:: max(1, len(images) // _CHECKED_ROW_COUNT)] = True
        onnx_runner = OnnxRunner(self.graph, hardware.threads)
        onnx_probabilities = onnx_runner(images[is_checked])
        if not np.allclose(probabilities[is_checked], onnx_probabilities, rtol=0, atol=_TOLERANCE):
            return onnx_runner(images)
        probabilities[is_checked] = onnx_probabilities
        return probabilities

    @torch.no_grad()
    def _predict_on_device(self, images: np.ndarray, hardware: Hardware) -> np.ndarray:
        network = copy.deepcopy(self._network).to(hardware.device).eval()
        view_runner = OnnxRunner(
            export_tta_views(self._recipe, self._shape, self._grids, self._polarity), hardware.threads
        )
        batch_probabilities = []
        with disable_tf32():
            for batch in view_runner.iterate_batches(images):
                views = torch.from_numpy(batch).to(hardware.device).view(len(batch), -1, *self._shape)
                batch_probabilities.append(
                    torch.stack([network(view.contiguous()).softmax(1) for view in views.unbind(1)]).mean(0)
                )
        return torch.cat(batch_probabilities).cpu().numpy()
