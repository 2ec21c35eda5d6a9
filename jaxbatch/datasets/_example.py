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


class _Unlike(Exception):
    """The records differ in their features, so they cannot be parsed at once."""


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
            columns = _by_name(stored, list(first))
            return {name: _stacked(columns[name], first[name]) for name in first}
        except (_Unlike, ValueError, messages.DecodeError):
            return None  # They are then read one by one, which names any record that is bad.


def _values(feature: Any) -> np.ndarray | list[bytes]:
    for kind, dtype in _DTYPES.items():
        if feature.HasField(kind):
            values = getattr(feature, kind).value
            if len(values) < 32:  # NumPy takes a few values more quickly from a list.
                values = values[:]
            return np.array(values, dtype)
    return feature.bytes_list.value[:]


def _merged(message: Any, contents: list[bytes], end: bytes) -> Any:
    """Parse messages as one. Each is followed by the marker `end`, which shows where it ended."""
    return message.FromString(end.join([*contents, b""]))


@functools.cache
def _end_of_example() -> bytes:
    end = _messages().Examples(features={"feature": {"keys": [_END_KEY], "values": [b""]}})
    return end.SerializeToString()


@functools.cache
def _end_of_feature(kind: str) -> bytes:
    return _messages().Feature(**{kind: {"value": [_END_VALUE]}}).SerializeToString()


def _by_name(stored: list[bytes], names: list[str]) -> dict[str, list[bytes]]:
    """Return every record's feature for each name. All have to have just these names."""
    merged = _merged(_messages().Examples, stored, _end_of_example())
    keys = merged.features.feature.keys[:]
    values = merged.features.feature.values[:]
    expected = [*map(str.encode, names), _END_KEY]
    if merged.feature_lists or not len(keys) == len(values) == len(stored) * len(expected):
        raise _Unlike
    if keys == expected * len(stored):
        return {name: values[i :: len(expected)] for i, name in enumerate(names)}

    # A writer may give each record an order of its own.
    numbers = {key: i for i, key in enumerate(expected)}
    found = np.fromiter(map(numbers.get, keys, itertools.repeat(-1)), int).reshape(len(stored), -1)
    order = np.argsort(found, axis=1)
    is_whole = (np.take_along_axis(found, order, 1) == np.arange(len(expected))).all()
    if not is_whole or (found[:, -1] != numbers[_END_KEY]).any():
        raise _Unlike
    in_order = np.take_along_axis(as_objects(values).reshape(found.shape), order, 1)
    return {name: in_order[:, i].tolist() for i, name in enumerate(names)}


def _stacked(features: list[bytes], first: np.ndarray) -> np.ndarray:
    """Return the features as rows. All have to have the dtype and the length of `first`."""
    kind = next(kind for kind, dtype in _DTYPES.items() if dtype == first.dtype)
    merged = _merged(_messages().Feature, features, _end_of_feature(kind))
    values = np.array(getattr(merged, kind).value, first.dtype)
    if len(merged.ListFields()) > 1 or len(values) != len(features) * (len(first) + 1):
        raise _Unlike
    rows = values.reshape(len(features), -1)[:, :-1].copy()
    if (rows == rows.dtype.type(_END_VALUE)).any():
        raise _Unlike
    return rows


def _has_other_fields(example: Any) -> bool:
    size = example.ByteSize()
    example.DiscardUnknownFields()
    return example.ByteSize() != size


def _no_example() -> ValueError:
    return ValueError("it is no tf.train.Example (load_tfrecord's parse=False gives the bytes)")


@functools.cache
def _messages() -> Any:
    descriptors = require("google.protobuf.descriptor_pb2", "Parsing an Example", "tfrecord")
    pools = importlib.import_module("google.protobuf.descriptor_pool")
    factory = importlib.import_module("google.protobuf.message_factory")
    errors = importlib.import_module("google.protobuf.message")
    file = descriptors.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for number, (field, spelled) in enumerate(fields.items(), 1):
            kind = spelled.lstrip("*")
            label = "LABEL_REPEATED" if spelled.startswith("*") else "LABEL_OPTIONAL"
            if kind in _SCHEMA:
                message.field.add(name=field, number=number, label=label, type_name=kind)
            else:
                scalar = f"TYPE_{kind.upper()}"
                message.field.add(name=field, number=number, label=label, type=scalar)
    classes = factory.GetMessages([file], pools.DescriptorPool())  # apart from TensorFlow's own
    return types.SimpleNamespace(DecodeError=errors.DecodeError, **classes)
