from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Manifest(_message.Message):
    __slots__ = ("version", "features", "summary", "indexing", "tokenizer", "shards", "ancestors", "classes", "appends", "order", "groups", "replaced", "limit")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    INDEXING_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    ANCESTORS_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    APPENDS_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    REPLACED_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    version: int
    features: _containers.RepeatedScalarFieldContainer[str]
    summary: Summary
    indexing: Indexing
    tokenizer: Tokenizing
    shards: _containers.RepeatedCompositeFieldContainer[Shard]
    ancestors: _containers.RepeatedScalarFieldContainer[int]
    classes: _containers.RepeatedScalarFieldContainer[str]
    appends: _containers.RepeatedScalarFieldContainer[bytes]
    order: int
    groups: _containers.RepeatedCompositeFieldContainer[Group]
    replaced: _containers.RepeatedScalarFieldContainer[str]
    limit: int
    def __init__(self, version: _Optional[int] = ..., features: _Optional[_Iterable[str]] = ..., summary: _Optional[_Union[Summary, _Mapping]] = ..., indexing: _Optional[_Union[Indexing, _Mapping]] = ..., tokenizer: _Optional[_Union[Tokenizing, _Mapping]] = ..., shards: _Optional[_Iterable[_Union[Shard, _Mapping]]] = ..., ancestors: _Optional[_Iterable[int]] = ..., classes: _Optional[_Iterable[str]] = ..., appends: _Optional[_Iterable[bytes]] = ..., order: _Optional[int] = ..., groups: _Optional[_Iterable[_Union[Group, _Mapping]]] = ..., replaced: _Optional[_Iterable[str]] = ..., limit: _Optional[int] = ...) -> None: ...

class Group(_message.Message):
    __slots__ = ("fields", "index", "added")
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    ADDED_FIELD_NUMBER: _ClassVar[int]
    fields: _containers.RepeatedScalarFieldContainer[str]
    index: _containers.RepeatedScalarFieldContainer[str]
    added: bool
    def __init__(self, fields: _Optional[_Iterable[str]] = ..., index: _Optional[_Iterable[str]] = ..., added: bool = ...) -> None: ...

class ShardIndex(_message.Message):
    __slots__ = ("shard", "summary")
    SHARD_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    shard: Shard
    summary: Summary
    def __init__(self, shard: _Optional[_Union[Shard, _Mapping]] = ..., summary: _Optional[_Union[Summary, _Mapping]] = ...) -> None: ...

class Shard(_message.Message):
    __slots__ = ("name", "size", "blocks", "lengths_offset", "length_width", "columns", "groups", "inputs")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_OFFSET_FIELD_NUMBER: _ClassVar[int]
    LENGTH_WIDTH_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    size: int
    blocks: bytes
    lengths_offset: int
    length_width: int
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    groups: _containers.RepeatedCompositeFieldContainer[Shard]
    inputs: str
    def __init__(self, name: _Optional[str] = ..., size: _Optional[int] = ..., blocks: _Optional[bytes] = ..., lengths_offset: _Optional[int] = ..., length_width: _Optional[int] = ..., columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ..., groups: _Optional[_Iterable[_Union[Shard, _Mapping]]] = ..., inputs: _Optional[str] = ...) -> None: ...

class Places(_message.Message):
    __slots__ = ("kind", "spans", "layout")
    KIND_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    kind: str
    spans: _containers.RepeatedCompositeFieldContainer[Span]
    layout: bytes
    def __init__(self, kind: _Optional[str] = ..., spans: _Optional[_Iterable[_Union[Span, _Mapping]]] = ..., layout: _Optional[bytes] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("file", "file_size", "start", "runs", "checksum")
    FILE_FIELD_NUMBER: _ClassVar[int]
    FILE_SIZE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    file: str
    file_size: int
    start: int
    runs: _containers.RepeatedScalarFieldContainer[int]
    checksum: int
    def __init__(self, file: _Optional[str] = ..., file_size: _Optional[int] = ..., start: _Optional[int] = ..., runs: _Optional[_Iterable[int]] = ..., checksum: _Optional[int] = ...) -> None: ...

class Contents(_message.Message):
    __slots__ = ("fields", "owners")
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    OWNERS_FIELD_NUMBER: _ClassVar[int]
    fields: _containers.RepeatedCompositeFieldContainer[ContentField]
    owners: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, fields: _Optional[_Iterable[_Union[ContentField, _Mapping]]] = ..., owners: _Optional[_Iterable[int]] = ...) -> None: ...

class ContentField(_message.Message):
    __slots__ = ("name", "is_list", "counts")
    NAME_FIELD_NUMBER: _ClassVar[int]
    IS_LIST_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    is_list: bool
    counts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., is_list: bool = ..., counts: _Optional[_Iterable[int]] = ...) -> None: ...

class Column(_message.Message):
    __slots__ = ("offset", "size", "raw_size", "checksum")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    RAW_SIZE_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    offset: int
    size: int
    raw_size: int
    checksum: int
    def __init__(self, offset: _Optional[int] = ..., size: _Optional[int] = ..., raw_size: _Optional[int] = ..., checksum: _Optional[int] = ...) -> None: ...

class Indexing(_message.Message):
    __slots__ = ("length", "length_scale", "fields", "further_lengths", "unscaled")
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    LENGTH_SCALE_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    FURTHER_LENGTHS_FIELD_NUMBER: _ClassVar[int]
    UNSCALED_FIELD_NUMBER: _ClassVar[int]
    length: str
    length_scale: float
    fields: _containers.RepeatedScalarFieldContainer[str]
    further_lengths: _containers.RepeatedScalarFieldContainer[str]
    unscaled: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, length: _Optional[str] = ..., length_scale: _Optional[float] = ..., fields: _Optional[_Iterable[str]] = ..., further_lengths: _Optional[_Iterable[str]] = ..., unscaled: _Optional[_Iterable[str]] = ...) -> None: ...

class Tokenizing(_message.Message):
    __slots__ = ("name", "field", "eos", "vocabulary", "digest", "before", "after", "literal_specials", "chat_template", "processor")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    EOS_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    LITERAL_SPECIALS_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    PROCESSOR_FIELD_NUMBER: _ClassVar[int]
    name: str
    field: str
    eos: int
    vocabulary: int
    digest: str
    before: _containers.RepeatedScalarFieldContainer[int]
    after: _containers.RepeatedScalarFieldContainer[int]
    literal_specials: bool
    chat_template: str
    processor: str
    def __init__(self, name: _Optional[str] = ..., field: _Optional[str] = ..., eos: _Optional[int] = ..., vocabulary: _Optional[int] = ..., digest: _Optional[str] = ..., before: _Optional[_Iterable[int]] = ..., after: _Optional[_Iterable[int]] = ..., literal_specials: bool = ..., chat_template: _Optional[str] = ..., processor: _Optional[str] = ...) -> None: ...

class Summary(_message.Message):
    __slots__ = ("samples", "schema", "fields", "long_integers")
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    LONG_INTEGERS_FIELD_NUMBER: _ClassVar[int]
    samples: int
    schema: bytes
    fields: _containers.RepeatedCompositeFieldContainer[FieldSummary]
    long_integers: _containers.RepeatedCompositeFieldContainer[Path]
    def __init__(self, samples: _Optional[int] = ..., schema: _Optional[bytes] = ..., fields: _Optional[_Iterable[_Union[FieldSummary, _Mapping]]] = ..., long_integers: _Optional[_Iterable[_Union[Path, _Mapping]]] = ...) -> None: ...

class Path(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class FieldSummary(_message.Message):
    __slots__ = ("path", "present", "smallest", "largest", "irregular", "binary_floats", "moments")
    PATH_FIELD_NUMBER: _ClassVar[int]
    PRESENT_FIELD_NUMBER: _ClassVar[int]
    SMALLEST_FIELD_NUMBER: _ClassVar[int]
    LARGEST_FIELD_NUMBER: _ClassVar[int]
    IRREGULAR_FIELD_NUMBER: _ClassVar[int]
    BINARY_FLOATS_FIELD_NUMBER: _ClassVar[int]
    MOMENTS_FIELD_NUMBER: _ClassVar[int]
    path: Path
    present: int
    smallest: _containers.RepeatedScalarFieldContainer[int]
    largest: _containers.RepeatedScalarFieldContainer[int]
    irregular: bool
    binary_floats: bool
    moments: Moments
    def __init__(self, path: _Optional[_Union[Path, _Mapping]] = ..., present: _Optional[int] = ..., smallest: _Optional[_Iterable[int]] = ..., largest: _Optional[_Iterable[int]] = ..., irregular: bool = ..., binary_floats: bool = ..., moments: _Optional[_Union[Moments, _Mapping]] = ...) -> None: ...

class Moments(_message.Message):
    __slots__ = ("shape", "count", "mean", "squares", "min", "max")
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    SQUARES_FIELD_NUMBER: _ClassVar[int]
    MIN_FIELD_NUMBER: _ClassVar[int]
    MAX_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    count: _containers.RepeatedScalarFieldContainer[float]
    mean: _containers.RepeatedScalarFieldContainer[float]
    squares: _containers.RepeatedScalarFieldContainer[float]
    min: _containers.RepeatedScalarFieldContainer[float]
    max: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., count: _Optional[_Iterable[float]] = ..., mean: _Optional[_Iterable[float]] = ..., squares: _Optional[_Iterable[float]] = ..., min: _Optional[_Iterable[float]] = ..., max: _Optional[_Iterable[float]] = ...) -> None: ...

class TokenLayout(_message.Message):
    __slots__ = ("lengths", "dtypes")
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    DTYPES_FIELD_NUMBER: _ClassVar[int]
    lengths: bytes
    dtypes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, lengths: _Optional[bytes] = ..., dtypes: _Optional[_Iterable[str]] = ...) -> None: ...

class TableLayout(_message.Message):
    __slots__ = ("fields", "groups", "schemas")
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    SCHEMAS_FIELD_NUMBER: _ClassVar[int]
    fields: _containers.RepeatedScalarFieldContainer[str]
    groups: _containers.RepeatedCompositeFieldContainer[RowGroup]
    schemas: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, fields: _Optional[_Iterable[str]] = ..., groups: _Optional[_Iterable[_Union[RowGroup, _Mapping]]] = ..., schemas: _Optional[_Iterable[bytes]] = ...) -> None: ...

class RowGroup(_message.Message):
    __slots__ = ("spans", "rows", "number", "schema", "owners")
    SPANS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    OWNERS_FIELD_NUMBER: _ClassVar[int]
    spans: _containers.RepeatedScalarFieldContainer[int]
    rows: _containers.RepeatedScalarFieldContainer[int]
    number: int
    schema: int
    owners: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, spans: _Optional[_Iterable[int]] = ..., rows: _Optional[_Iterable[int]] = ..., number: _Optional[int] = ..., schema: _Optional[int] = ..., owners: _Optional[_Iterable[int]] = ...) -> None: ...
