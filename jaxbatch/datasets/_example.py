"""TensorFlow's `Example` and `SequenceExample`, parsed by protobuf from a schema of our own."""

import functools
import importlib
import itertools
import types
from typing import Any

import numpy as np

from jaxbatch._core.arrays import as_objects
from jaxbatch._core.extras import require
from jaxbatch._sources.shards import Decoder

# The fields of each message, numbered from 1. A type with a star is repeated.
_SCHEMA = {
    "BytesList": {"value": "*bytes"},
    "FloatList": {"value": "*float"},
    "Int64List": {"value": "*int64"},
    "Feature": {"bytes_list": "BytesList", "float_list": "FloatList", "int64_list": "Int64List"},
    "Named": {"key": "string", "value": "Feature"},
    "Features": {"feature": "*Named"},
    "FeatureList": {"feature": "*Feature"},
    "NamedList": {"key": "string", "value": "FeatureList"},
    "FeatureLists": {"feature_list": "*NamedList"},
    "Example": {"features": "Features", "feature_lists": "FeatureLists"},
    # Protobuf merges messages that lie end to end. Read as these, many examples give one list of
    # all their names, and one of all their features.
    "AllNamed": {"keys": "*bytes", "values": "*bytes"},
    "AllFeatures": {"feature": "AllNamed"},
    "Examples": {"features": "AllFeatures", "feature_lists": "*bytes"},
}
_DTYPES: dict[str, np.dtype] = {
    "float_list": np.dtype(np.float32),
    "int64_list": np.dtype(np.int64),
}
_END_KEY = b"\xff"  # no name has it, since it is not UTF-8
_END_VALUE = -0x5EED5 * 2**40  # both dtypes hold it exactly


class Examples(Decoder):
    def __init__(self) -> None:
        _messages()  # a missing extra is named now

    def one(self, stored: bytes) -> dict[str, Any]:
        messages = _messages()
        try:
            example = messages.Example.FromString(stored)
        except messages.DecodeError:
            raise _no_example() from None
        record: dict[str, Any] = {
            entry.key: _values(entry.value) for entry in example.features.feature
        }
        if example.HasField("feature_lists"):
            for entry in example.feature_lists.feature_list:
                if entry.key in record:
                    raise ValueError(f"{entry.key!r} is both a feature and a feature list")
                record[entry.key] = list(map(_values, entry.value.feature))
        if not record and _has_other_fields(example):
            raise _no_example()
        return record

    def stacked(self, stored: list[bytes]) -> dict[str, np.ndarray] | None:
        """For numbers of one shape, it parses each feature of all the records at once."""
        messages = _messages()
        try:
            first = self.one(stored[0])
            if not first or not all(isinstance(x, np.ndarray) for x in first.values()):
                return None
            end = messages.Examples(features={"feature": {"keys": [_END_KEY], "values": [b""]}})
            merged = messages.Examples.FromString(_each_with(stored, end))
            columns = None if merged.feature_lists else _by_name(merged, list(first), len(stored))
            if columns is None:
                return None
            batch = {name: _stacked(x, first[name]) for name, x in zip(first, columns, strict=True)}
        except (ValueError, messages.DecodeError):
            return None  # reading them one by one names the record
        return None if any(x is None for x in batch.values()) else batch  # type: ignore[return-value]


def _values(feature: Any) -> np.ndarray | list[bytes]:
    for kind, dtype in _DTYPES.items():
        if feature.HasField(kind):
            values = getattr(feature, kind).value
            return np.array(
                values[:] if len(values) < 32 else values, dtype
            )  # whichever is quicker
    return feature.bytes_list.value[:]


def _each_with(contents: list[bytes], end: Any) -> bytes:
    """Serialized messages, each followed by a marker that shows where it ended after merging."""
    return end.SerializeToString().join([*contents, b""])


def _by_name(merged: Any, names: list[str], count: int) -> list[list[bytes]] | None:
    """For each name, every record's feature; or `None` unless all have just these names."""
    keys, values = merged.features.feature.keys[:], merged.features.feature.values[:]
    numbers = {key: i for i, key in enumerate([*map(str.encode, names), _END_KEY])}
    if not len(keys) == len(values) == count * len(numbers):
        return None
    if keys == list(numbers) * count:
        return [values[i :: len(numbers)] for i in range(len(names))]
    found = np.fromiter(map(numbers.get, keys, itertools.repeat(-1)), int).reshape(count, -1)
    order = np.argsort(found, axis=1)  # a writer may give each record an order of its own
    is_whole = (np.take_along_axis(found, order, 1) == np.arange(len(numbers))).all()
    if not is_whole or (found[:, -1] != len(names)).any():
        return None
    return np.take_along_axis(as_objects(values).reshape(count, -1), order, 1).T[:-1].tolist()


def _stacked(features: list[bytes], first: np.ndarray) -> np.ndarray | None:
    """The features as rows, or `None` unless all have the dtype and the length of `first`."""
    kind = next(kind for kind, dtype in _DTYPES.items() if dtype == first.dtype)
    message = _messages().Feature
    merged = message.FromString(_each_with(features, message(**{kind: {"value": [_END_VALUE]}})))
    values = np.array(getattr(merged, kind).value, first.dtype)
    if len(merged.ListFields()) > 1 or len(values) != len(features) * (len(first) + 1):
        return None
    rows = values.reshape(len(features), -1)
    return None if (rows[:, :-1] == _END_VALUE).any() else rows[:, :-1].copy()


def _has_other_fields(example: Any) -> bool:
    size = example.ByteSize()
    example.DiscardUnknownFields()
    return example.ByteSize() != size


def _no_example() -> ValueError:
    return ValueError("it is no tf.train.Example (load_tfrecord's parse=False gives the bytes)")


@functools.cache
def _messages() -> Any:
    descriptors = require("google.protobuf.descriptor_pb2", "Parsing an Example", "tfrecord")
    pools, factory, errors = (
        importlib.import_module(f"google.protobuf.{name}")
        for name in ("descriptor_pool", "message_factory", "message")
    )
    file = descriptors.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for number, (field, spelled) in enumerate(fields.items(), 1):
            kind = spelled.lstrip("*")
            label = "LABEL_OPTIONAL" if kind == spelled else "LABEL_REPEATED"
            typed = {"type_name": kind} if kind in _SCHEMA else {"type": f"TYPE_{kind.upper()}"}
            message.field.add(name=field, number=number, label=label, **typed)
    classes = factory.GetMessages([file], pools.DescriptorPool())  # apart from TensorFlow's own
    return types.SimpleNamespace(DecodeError=errors.DecodeError, **classes)
