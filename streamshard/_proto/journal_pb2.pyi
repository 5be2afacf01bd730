from streamshard._proto import format_pb2 as _format_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Segment(_message.Message):
    __slots__ = ("last", "shards", "types", "fields", "skipped", "length", "spelling")
    LAST_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    TYPES_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    SPELLING_FIELD_NUMBER: _ClassVar[int]
    last: bool
    shards: _containers.RepeatedCompositeFieldContainer[_format_pb2.ShardIndex]
    types: _format_pb2.Summary
    fields: _containers.RepeatedScalarFieldContainer[str]
    skipped: int
    length: str
    spelling: int
    def __init__(self, last: bool = ..., shards: _Optional[_Iterable[_Union[_format_pb2.ShardIndex, _Mapping]]] = ..., types: _Optional[_Union[_format_pb2.Summary, _Mapping]] = ..., fields: _Optional[_Iterable[str]] = ..., skipped: _Optional[int] = ..., length: _Optional[str] = ..., spelling: _Optional[int] = ...) -> None: ...
