"""From TFDS's `features.json` to a decoder of its records.

A record is a flat `Example`, whose names are paths in the tree of features. Sequences only add axes
to the leaves below them, so each leaf is decoded by itself.
"""

import dataclasses
import functools
import itertools
import json
import math
import zlib
from typing import Any

import numpy as np

from jaxbatch._core.arrays import as_objects, offsets_of
from jaxbatch._files import framing
from jaxbatch._sources.shards import Decoder
from jaxbatch.datasets._example import Examples

_TEXT = {"dtype": "string", "is_text": True}
_PLAIN: dict[str, dict[str, Any]] = {
    "Text": _TEXT | {"optional": True},  # TFDS does not write down whether it is.
    "Image": {"dtype": "string"},
    "LabeledImage": {"dtype": "string"},
    "ClassLabel": {"dtype": "int64"},
    "BBoxFeature": {"dtype": "float32", "shape": [4]},
}


class Features(Decoder):
    def __init__(self, described: dict[str, Any]) -> None:
        self._examples = Examples()
        self._tree = _tree(described, "", ())

    def one(self, stored: bytes) -> Any:
        return _decoded(self._tree, self._examples.one(stored))


@dataclasses.dataclass(frozen=True)
class _Leaf:
    name: str
    lengths: tuple[int, ...]
    """Those of the sequences that it lies in. Here and in `shape`, -1 stands for any."""
    shape: tuple[int, ...]
    dtype: np.dtype
    encoding: str
    is_text: bool
    is_optional: bool

    def decode(self, flat: dict[str, Any]) -> Any:
        stored = flat.get(self.name, ())
        if self._is_scalar and len(stored) == 1:  # Most features are, and need no more work.
            if isinstance(stored, list) and self.dtype.hasobject and not self.is_text:
                return stored[0]
            if isinstance(stored, np.ndarray) and stored.dtype == self.dtype:
                return stored[0]
        return self._decode_any(flat)

    @functools.cached_property
    def _is_scalar(self) -> bool:
        return not (self.lengths or self.shape) and self.encoding == "none"

    def _decode_any(self, flat: dict[str, Any]) -> Any:
        """A sequence of sequences is stored as its values and the lengths at each depth."""
        has_shapes = self.shape.count(-1) > 1
        name = f"{self.name}/value" if has_shapes else self.name
        is_nested = len(self.lengths) > 1
        inner = "/ragged_flat_values" if is_nested else ""
        lengths = (-1,) if is_nested else self.lengths
        stored = flat.get(name + inner)
        if stored is None:
            stored = self._missing(lengths)
        if self.encoding == "none":
            values: Any = self._cast(stored).reshape(lengths + self.shape)[()]
        else:
            shapes = [self.shape] * len(stored)
            if has_shapes:
                sizes = flat[f"{self.name}/shape{inner}"]
                shapes = np.reshape(sizes, (-1, len(self.shape))).tolist()
            values = self._unpacked(stored, shapes)
        for depth in reversed(range(len(self.lengths) - 1)):
            edges = offsets_of(np.asarray(flat[f"{name}/ragged_row_lengths_{depth}"], int)).tolist()
            if edges[-1] != len(values):
                raise ValueError(f"its lengths sum to {edges[-1]}, for {len(values)} values")
            values = [values[start:stop] for start, stop in itertools.pairwise(edges)]
        return values

    def _cast(self, stored: Any) -> np.ndarray:
        if len(stored) and isinstance(stored, list) != self.dtype.hasobject:
            raise ValueError("one has bytes and the other numbers")
        if self.is_text:
            stored = [text.decode(errors="surrogateescape") for text in stored]
        if self.dtype.hasobject:
            return as_objects(stored)
        return np.asarray(stored).astype(self.dtype)

    def _unpacked(self, stored: list[bytes], shapes: list[Any]) -> Any:
        """Tensors that are stored as their bytes. In a sequence, those of one shape are stacked."""
        if self.encoding == "zlib":
            stored = list(map(_inflated, stored))
        pairs = zip(stored, shapes, strict=True)
        tensors = [np.frombuffer(bytearray(x), self.dtype).reshape(shape) for x, shape in pairs]
        if not self.lengths:
            (tensor,) = tensors
            return tensor[()]
        if not tensors:
            return np.zeros((0, *(max(size, 0) for size in self.shape)), self.dtype)
        if len({tensor.shape for tensor in tensors}) > 1:
            return tensors
        return np.stack(tensors)

    def _missing(self, lengths: tuple[int, ...]) -> Any:
        """Return what TFDS gives for a feature that a record lacks."""
        shape = lengths
        if self.encoding == "none":
            shape += self.shape
        if -1 in shape:
            return []
        if not self.is_optional or self.encoding != "none":
            raise ValueError("the record lacks it")
        if self.dtype.hasobject:
            return [b""] * math.prod(shape)
        if self.dtype == bool:
            return np.zeros(math.prod(shape), bool)
        limits = np.finfo if self.dtype.kind == "f" else np.iinfo
        return np.full(math.prod(shape), limits(self.dtype).min, self.dtype)


def _decoded(tree: Any, flat: dict[str, Any]) -> Any:
    if isinstance(tree, dict):
        return {name: _decoded(below, flat) for name, below in tree.items()}
    try:
        return tree.decode(flat)
    except (ValueError, KeyError, zlib.error) as error:
        raise ValueError(
            f"its feature {tree.name!r} does not fit features.json ({error})"
        ) from None


def _inflated(content: bytes) -> bytes:
    stream = zlib.decompressobj()
    inflated = stream.decompress(content, framing.LARGEST_RECORD)
    if not stream.eof:
        raise ValueError(f"it is cut short, or has more than {framing.LARGEST_RECORD:,} bytes")
    return inflated


def _tree(feature: dict[str, Any], name: str, lengths: tuple[int, ...]) -> Any:
    """Return nested dicts of `_Leaf`."""
    kind, content = _kind_and_content(feature, name)

    def path(key: str) -> str:
        return f"{name}/{key}" if name else key

    if kind == "FeaturesDict":
        return {key: _tree(x, path(key), lengths) for key, x in sorted(content.items())}
    if kind in ("Sequence", "Dataset"):
        length = content.get("length", 0)  # protobuf's JSON leaves a zero out
        return _tree(content["feature"], name, (*lengths, -1 if length is None else int(length)))
    if kind == "Translation":
        return {key: _leaf(_TEXT, path(key), lengths) for key in sorted(content["languages"])}
    if kind == "TranslationVariableLanguages":
        return {key: _leaf(_TEXT, path(key), (*lengths, -1)) for key in ("language", "translation")}
    if kind == "Video":
        return _leaf(_PLAIN["Image"], name, (*lengths, -1))
    if content.get("use_encoder") or content.get("lazyDecode") or content.get("lazy_decode"):
        raise _unreadable(name, f"{kind} with a text encoder or lazy decoding")
    if kind in ("Tensor", "Scalar", "Audio"):
        return _leaf(content, name, lengths)
    if kind not in _PLAIN:
        raise _unreadable(name, kind)
    return _leaf({"optional": content.get("optional")} | _PLAIN[kind], name, lengths)


def _kind_and_content(feature: dict[str, Any], name: str) -> tuple[str, dict[str, Any]]:
    """TFDS has written features in two ways: as `type` and `content`, and later as protobuf."""
    if "type" in feature:
        class_name = feature["type"]
        content = feature["content"]
        is_proto = "proto_cls" in feature
    else:
        class_name = feature.get("pythonClassName", "of no class")
        content = next((value for value in feature.values() if isinstance(value, dict)), {})
        is_proto = "jsonFeature" not in feature
        if not is_proto:
            content = content["json"]
    if isinstance(content, str):
        content = json.loads(content)
    module, _, kind = class_name.rpartition(".")
    if not module.startswith("tensorflow_datasets.core.features"):
        raise _unreadable(name, class_name)
    if kind == "FeaturesDict" and is_proto:
        content = content.get("features", {})
    return kind, content


def _leaf(content: dict[str, Any], name: str, lengths: tuple[int, ...]) -> _Leaf:
    sizes = content.get("shape", [])
    if isinstance(sizes, dict):
        sizes = sizes.get("dimensions", [])
    shape = tuple(-1 if size is None else int(size) for size in sizes)
    spelled = content["dtype"]
    try:
        dtype = np.dtype(object if spelled in ("string", "str", "object", "bytes") else spelled)
    except TypeError:
        raise _unreadable(name, f"Tensor of {spelled}") from None

    encoding = (content.get("encoding") or "none").lower()
    # Nested sequences store their own lengths, so together they are one unknown size.
    outer = lengths if len(lengths) < 2 else (-1,)
    unknown = (outer + shape).count(-1)
    if encoding not in ("none", "bytes", "zlib") or (encoding == "none" and unknown > 1):
        raise _unreadable(
            name, f"Tensor with the encoding {encoding!r} and {unknown} unknown sizes"
        )
    is_text = bool(content.get("is_text"))
    is_optional = bool(content.get("optional"))
    return _Leaf(name, lengths, shape, dtype, encoding, is_text, is_optional)


def _unreadable(name: str, what: str) -> ValueError:
    return ValueError(
        f"The feature {name!r} is a {what}, which load_tfds cannot decode. If the shards are "
        "TFRecord, load_tfrecord gives their features as they are stored."
    )
