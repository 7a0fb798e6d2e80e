"""Builds message classes from descriptors at import time.

Code from protoc refuses a protobuf runtime older than itself; descriptors load in any. The pool is
private, so they cannot clash with another copy of the API in the same process.
"""

from importlib import resources

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

_POOL = descriptor_pool.DescriptorPool()
_SERIALIZED = resources.files("quantd.v1").joinpath("descriptors.binpb").read_bytes()
for _file in descriptor_pb2.FileDescriptorSet.FromString(_SERIALIZED).file:
    _POOL.AddSerializedFile(_file.SerializeToString())


def symbols_of(file_name: str) -> dict[str, object]:
    """Returns what the generated module of a .proto file would define."""
    file = _POOL.FindFileByName(file_name)
    symbols: dict[str, object] = {"DESCRIPTOR": file}
    for name, message in file.message_types_by_name.items():
        symbols[name] = message_factory.GetMessageClass(message)
    for name, enum in file.enum_types_by_name.items():
        symbols[name] = EnumTypeWrapper(enum)
        symbols.update((value.name, value.number) for value in enum.values)
    return symbols
