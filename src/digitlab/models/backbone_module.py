"""A backbone as a PyTorch module: loading it from timm, exporting it to ONNX, and embedding on a GPU."""

import copy
from typing import Any

import numpy as np
import timm
import torch
from torch import nn
from torch.nn import functional

from digitlab.config.hardware import Hardware
from digitlab.config.initialization import PRETRAINED_PREFIX
from digitlab.console import print_line
from digitlab.data.shape import Shape
from digitlab.errors import BackboneUnavailableError, DigitlabError
from digitlab.inference.embeddings import Embedder
from digitlab.inference.onnx_graph import GraphBuilder, OnnxRunner, describe_tensor
from digitlab.models.torch_onnx import export_with_torch
from digitlab.models.vit_onnx import add_transformer, is_plain_transformer
from digitlab.training.device import disable_tf32

_CONNECTION_TIMEOUT_SECONDS = 5
_WEIGHTS_FILE = "model.safetensors"
_TOLERANCE = 1e-4  # of an element of an embedding with unit length


def load_backbone_module(name: str) -> Any:
    """Returns the timm model without its classifier. `name` is timm:NAME or an absolute directory."""
    with torch.random.fork_rng([]):
        module = _load_from_hub(name) if name.startswith(PRETRAINED_PREFIX) else _load_from_directory(name)
    return round_weights(module.eval())


def round_weights(module: Any) -> Any:
    """A transformer's graph stores its matrices in fp16, which halves its size. The module must agree with it."""
    for layer in module.modules() if is_plain_transformer(module) else ():
        if isinstance(layer, nn.Linear):
            layer.weight.data = layer.weight.data.half().float()
    return module


def set_input_size(module: Any, size: tuple[int, int]) -> Any:
    if is_plain_transformer(module):
        module.set_input_size(img_size=tuple(size))
    return module


def count_flops(module: Any, size: tuple[int, int]) -> float:
    """Counts the linear and convolutional layers, because torch's FLOP counter takes seconds to import."""
    module, counts = set_input_size(copy.deepcopy(module), size), []
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            layer.register_forward_hook(
                lambda layer, _, output: counts.append(output.numel() * layer.weight[0].numel())
            )
    with torch.no_grad():
        module(torch.zeros(1, 3, *size))
    return 2.0 * max(1, sum(counts))


def export_transformer(module: Any) -> bytes | None:
    """A graph for every input size, or None if `module` has a layer that `add_transformer` does not reproduce."""
    if not is_plain_transformer(module):
        return None
    graph = GraphBuilder(Shape(3, 0, 0))
    exported = _finish_backbone(graph, add_transformer(graph, "images", module))
    size = 3 * module.patch_embed.patch_size[0], 2 * module.patch_embed.patch_size[1]
    images = torch.randn(2, 3, *size, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = functional.normalize(set_input_size(copy.deepcopy(module), size)(images))
    return exported if np.allclose(OnnxRunner(exported, 1)(images.numpy()), expected, 0, _TOLERANCE) else None


def export_at_size(module: Any, size: tuple[int, int]) -> bytes:
    graph = GraphBuilder(Shape(3, *size))
    exported = export_with_torch(set_input_size(module, size), graph.shape)
    return _finish_backbone(graph, graph.include(exported, "images"))


def create_torch_embedder(module: nn.Module, stem: bytes, hardware: Hardware) -> Embedder:
    """In full precision, so that the embeddings are those of the ONNX graph."""
    module, run_stem = module.to(hardware.device).eval(), OnnxRunner(stem, hardware.threads)

    def embed(images: np.ndarray) -> np.ndarray:
        with torch.inference_mode(), disable_tf32():
            return functional.normalize(module(torch.from_numpy(run_stem(images)).to(hardware.device))).cpu().numpy()

    return embed


def _finish_backbone(graph: GraphBuilder, features: str) -> bytes:
    norms = graph.op("Max", graph.op("ReduceL2", features, [1]), 1e-12)
    inputs = describe_tensor("images", 3, "height", "width")
    return graph.serialize(graph.op("Div", features, norms), inputs, describe_tensor("embeddings", "features"))


def _load_from_hub(name: str) -> Any:
    model_name = name.removeprefix(PRETRAINED_PREFIX)
    # The name can come from a stored run, so it must be in timm's registry: never a URL or another repository.
    if model_name not in {*timm.list_pretrained(), *timm.list_models(pretrained=True, include_tags=False)}:
        raise DigitlabError(f"backbone: timm has no pretrained model {model_name!r}; timm.list_pretrained() lists them")
    config: Any = timm.models.get_pretrained_cfg(model_name)
    overlay = {"file": _download_weights(name, config.hf_hub_id), "custom_load": False}
    return timm.create_model(model_name, pretrained=True, pretrained_cfg_overlay=overlay, num_classes=0)


def _download_weights(name: str, repository: str) -> str:
    import huggingface_hub as hub

    try:
        if isinstance(path := hub.try_to_load_from_cache(repository, _WEIGHTS_FILE), str):
            return path
        # One attempt with a short timeout, because the download retries for minutes on a machine without internet.
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, _WEIGHTS_FILE), timeout=_CONNECTION_TIMEOUT_SECONDS)
        print_line(f"  Downloading {name}")
        return str(hub.hf_hub_download(repository, _WEIGHTS_FILE))
    except Exception as error:  # the errors of the hub and of its HTTP client share no other base class
        raise BackboneUnavailableError(
            f"the weights of {name} could not be downloaded ({type(error).__name__}); "
            "without internet, pass a directory of weights as --backbone"
        ) from None


def _load_from_directory(directory: str) -> Any:
    try:
        return timm.create_model(f"local-dir:{directory}", pretrained=True, num_classes=0)
    except Exception as error:  # a foreign or damaged file fails anywhere in timm, json or safetensors
        message = str(error).strip().partition("\n")[0][:200]
        raise DigitlabError(
            f"backbone: {directory} does not load as a timm model ({type(error).__name__}: {message})"
        ) from None
