"""Parser for the architecture notation of the `layers` setting."""

import re
from dataclasses import dataclass

from digitlab.errors import DigitlabError

_SIZE_PATTERN = r"[1-9]\d{0,17}"
_LAYER_PATTERNS = {
    "convolution": rf"c(?P<size>{_SIZE_PATTERN})(k(?P<kernel>[13579]))?(s(?P<stride>{_SIZE_PATTERN}))?(?P<unpadded>u)?",
    "whitening": r"white(s(?P<stride>[12]))?",
    "residual": r"res(?P<depth>[1-9])?(?P<gelu>g)?",
    "dense": rf"d(?P<size>{_SIZE_PATTERN})",
    "norm": "bn",
    "relu": "relu",
    "gelu": "gelu",
    "pool": "pool",
    "global_max": "gmax",
    "global_mean": "gmean",
    "dropout": r"drop(?P<rate>0\.\d+)?",
    "channel_dropout": r"cdrop(?P<rate>0\.\d+)?",
}
_SPATIAL_KINDS = {"convolution", "whitening", "residual", "pool", "global_max", "global_mean", "channel_dropout"}
_EXAMPLES = "c32, c32k5s2, c32u, white, whites1, res, res1g, d128, bn, relu, gelu, pool, gmax, gmean, drop0.2, cdrop0.2"


@dataclass(frozen=True)
class Layer:
    kind: str
    size: int = 0
    kernel: int = 3
    stride: int = 1
    padded: bool = True
    depth: int = 2
    rate: float | None = None
    uses_gelu: bool = False  # in a residual block, instead of ReLU


def parse_layers(text: str) -> list[Layer]:
    layers = [_parse_layer(token) for token in text.split()]
    kinds = [layer.kind for layer in layers]
    if "dense" in kinds and _SPATIAL_KINDS & set(kinds[kinds.index("dense") :]):
        raise DigitlabError(
            "layers: convolutions, residual blocks, pooling and channel dropout must come before the first dense layer"
        )
    if "whitening" in kinds[1:]:
        raise DigitlabError("layers: 'white' must come first")
    return layers


def _parse_layer(token: str) -> Layer:
    for kind, pattern in _LAYER_PATTERNS.items():
        if match := re.fullmatch(pattern, token):
            groups = {name: value for name, value in match.groupdict().items() if value}
            return Layer(
                kind,
                size=int(groups.get("size", 0)),
                kernel=int(groups.get("kernel", 3)),
                stride=int(groups.get("stride", 2 if kind == "whitening" else 1)),
                padded="unpadded" not in groups,
                depth=int(groups.get("depth", 2)),
                rate=float(groups["rate"]) if "rate" in groups else None,
                uses_gelu="gelu" in groups,
            )
    raise DigitlabError(f"layers: {token!r} is not a valid layer; expected one like {_EXAMPLES}")
