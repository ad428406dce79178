"""Runs a model's components on a dataset's images, for scoring. Embeddings come from the cache where it has them."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from digitlab.data.shape import Shape
from digitlab.inference.embeddings import compute_embeddings, create_onnx_embedder
from digitlab.inference.onnx_graph import ModelComponent, OnnxRunner, get_input_shapes


def predict_components(
    components: Sequence[ModelComponent], get_images: Callable[[Shape], np.ndarray], threads: int
) -> np.ndarray:
    """The model's uncalibrated probabilities. `get_images` gives the same rows at each input shape."""
    images = {shape: get_images(shape) for shape in get_input_shapes(components)}

    def predict_component(component: ModelComponent) -> np.ndarray:
        inputs = images[component.shape]
        if component.feature_graphs:
            inputs = embed_with_component(component, inputs, threads)
        return component.weight * OnnxRunner(component.graph, threads)(inputs)

    return np.sum([predict_component(component) for component in components], 0)


def embed_with_component(component: ModelComponent, images: np.ndarray, threads: int) -> np.ndarray:
    graphs = component.feature_graphs
    return compute_embeddings(graphs, images, partial(create_onnx_embedder, graphs, threads))
