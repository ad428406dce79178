"""`Backbone`: a pretrained feature extractor as ONNX graphs. Each is exported once, and then read from the cache."""

import contextlib
import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from digitlab.cache import evict_least_recently_used, get_cache_directory, write_cache_file
from digitlab.config.hardware import Hardware
from digitlab.config.initialization import PRETRAINED_PREFIX
from digitlab.data.dataset import Dataset
from digitlab.data.hashing import compute_digest
from digitlab.data.kaggle_paths import resolve_kaggle_path
from digitlab.data.shape import Shape
from digitlab.errors import DigitlabError
from digitlab.inference.embeddings import Embedder, compute_embeddings, create_onnx_embedder
from digitlab.inference.onnx_graph import GraphBuilder, describe_tensor

_EXPORT_VERSION = 1  # invalidates the cached graphs
_MAX_CACHE_BYTES = 4 * 2**30
_MAX_SQUARE_ASPECT_RATIO = 1.55
_CONVOLUTIONAL_MULTIPLE = 16


@dataclass(frozen=True)
class BackboneInfo:
    name: str
    license: str | None
    mean: list[float]
    std: list[float]
    flops: float  # for one image of 224x224 pixels
    size_multiple: int
    fixed_size: list[int] | None  # if the architecture accepts only one

    def __str__(self) -> str:
        return format_weights_notice(self.name, self.license)


@dataclass(frozen=True)
class Backbone:
    """`stem` maps a dataset's uint8 images to the input of `graph`, which maps that to embeddings of unit length."""

    info: BackboneInfo
    size: tuple[int, int]
    stem: bytes = field(repr=False)
    graph: bytes = field(repr=False)
    load_module: Callable[[], Any] = field(repr=False)

    @property
    def feature_graphs(self) -> tuple[bytes, bytes]:
        return self.stem, self.graph

    def embed(self, images: np.ndarray, hardware: Hardware) -> np.ndarray:
        return compute_embeddings(self.feature_graphs, images, partial(self.get_embedder, hardware))

    def get_embedder(self, hardware: Hardware) -> Embedder:
        if hardware not in self._embedders:
            if hardware.device == "cpu":
                self._embedders[hardware] = create_onnx_embedder(self.feature_graphs, hardware.threads)
            else:
                from digitlab.models.backbone_module import create_torch_embedder

                self._embedders[hardware] = create_torch_embedder(self.load_module(), self.stem, hardware)
        return self._embedders[hardware]

    @cached_property
    def _embedders(self) -> dict[Hardware, Embedder]:
        return {}


def format_weights_notice(name: str, license_name: str | None) -> str:
    return f"{name} (license: {license_name or 'not stated'})"


def resolve_backbone_name(name: str) -> str:
    """Returns timm:NAME unchanged, and a directory as an absolute path."""
    if name.startswith(PRETRAINED_PREFIX):
        return name
    directory = resolve_kaggle_path(Path(name).expanduser())
    if not (directory / "config.json").is_file():
        raise DigitlabError(
            f"backbone: {name!r} is invalid; expected timm:NAME, "
            "or a directory with a timm model's config.json and model.safetensors"
        )
    return str(directory.resolve())


def compute_weights_key(name: str) -> str:
    """Changes if a local directory's files do. The weights under a timm name are never replaced."""
    paths = [] if name.startswith(PRETRAINED_PREFIX) else sorted(filter(Path.is_file, Path(name).iterdir()))
    files = [(path.name, path.stat().st_size, path.stat().st_ctime_ns) for path in paths]
    return compute_digest(name, files, version("timm"), _EXPORT_VERSION)


def read_backbone_info(name: str) -> BackboneInfo:
    """On a cache miss, this also exports a transformer, so that its weights are loaded once."""
    key = compute_weights_key(name)

    def describe_module() -> bytes:
        module = _load_module(name)
        _read_or_create(f"{key}.onnx", lambda: _export_for_any_size(module))
        return _describe_module(name, module)

    return BackboneInfo(**json.loads(_read_or_create(f"{key}.json", describe_module)))


def load_backbone(name: str, resolution: int, dataset: Dataset) -> Backbone:
    """Imports timm only on a cache miss."""
    key = compute_weights_key(name)

    load_module = cache(partial(_load_module, name))

    def load_resized_module() -> Any:
        from digitlab.models.backbone_module import set_input_size

        return set_input_size(load_module(), size)

    def export_for_one_size() -> bytes:
        from digitlab.models.backbone_module import export_at_size

        return export_at_size(load_module(), size)

    info = read_backbone_info(name)
    size = _choose_size(info, resolution, dataset.shape)
    graph = _read_or_create(f"{key}.onnx", lambda: _export_for_any_size(load_module())) or _read_or_create(
        "{}-{}x{}.onnx".format(key, *size), export_for_one_size
    )
    return Backbone(info, size, _build_stem(info, size, dataset), graph, load_resized_module)


def _load_module(name: str) -> Any:
    from digitlab.models.backbone_module import load_backbone_module

    return load_backbone_module(name)


def _export_for_any_size(module: Any) -> bytes:
    """Empty if `module` needs a graph for each size."""
    from digitlab.models.backbone_module import export_transformer

    return export_transformer(module) or b""


def _describe_module(name: str, module: Any) -> bytes:
    from digitlab.models.backbone_module import count_flops
    from digitlab.models.vit_onnx import is_plain_transformer

    config, is_transformer = module.pretrained_cfg, is_plain_transformer(module)
    if config["input_size"][0] != 3:
        raise DigitlabError(f"backbone: {name} takes {config['input_size'][0]} channel(s); expected an RGB model")
    has_fixed_size = not is_transformer and (config.get("fixed_input_size") or config.get("min_input_size"))
    info = BackboneInfo(
        name if name.startswith(PRETRAINED_PREFIX) else Path(name).name,
        config.get("license"),
        config["mean"],
        config["std"],
        count_flops(module, config["input_size"][1:] if has_fixed_size else (224, 224)),
        module.patch_embed.patch_size[0] if is_transformer else _CONVOLUTIONAL_MULTIPLE,
        config["input_size"][1:] if has_fixed_size else None,
    )
    return json.dumps(vars(info)).encode()


def _choose_size(info: BackboneInfo, resolution: int, shape: Shape) -> tuple[int, int]:
    """Never crops. Backbones are trained on squares, so only elongated images keep their aspect ratio."""
    is_elongated = max(shape.image_size) > _MAX_SQUARE_ASPECT_RATIO * min(shape.image_size)
    aspect_root, multiple = math.sqrt(shape.width / shape.height) if is_elongated else 1, info.size_multiple
    height, width = info.fixed_size or (
        multiple * max(2, round(length / multiple)) for length in (resolution / aspect_root, resolution * aspect_root)
    )
    return height, width


def _build_stem(info: BackboneInfo, size: tuple[int, int], dataset: Dataset) -> bytes:
    graph = GraphBuilder(dataset.shape, dataset.polarity)
    x = graph.resize_bicubic(graph.add_scaled_images(), list(size))
    mean, std = (np.array(values, float)[:, None, None] for values in (info.mean, info.std))
    x = graph.op("Div", graph.op("Sub", x, mean), std)  # also broadcasts a gray image to three channels
    return graph.serialize(x, graph.describe_pixels(), describe_tensor("images", 3, *size))


def _read_or_create(file_name: str, create: Callable[[], bytes]) -> bytes:
    path = get_cache_directory("backbones") / file_name
    with contextlib.suppress(FileNotFoundError):
        os.utime(path)
        return path.read_bytes()
    write_cache_file(path, content := create())
    evict_least_recently_used(path.parent, _MAX_CACHE_BYTES)
    return content
