from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Cursor(_message.Message):
    __slots__ = ("order_version", "data", "shards", "view", "seed", "shuffle", "bucket", "tail", "pack", "pack_whole", "epoch", "legs", "whole_parts", "revision", "views", "has_first_view", "replacements")
    ORDER_VERSION_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    VIEW_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_FIELD_NUMBER: _ClassVar[int]
    BUCKET_FIELD_NUMBER: _ClassVar[int]
    TAIL_FIELD_NUMBER: _ClassVar[int]
    PACK_FIELD_NUMBER: _ClassVar[int]
    PACK_WHOLE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    LEGS_FIELD_NUMBER: _ClassVar[int]
    WHOLE_PARTS_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    VIEWS_FIELD_NUMBER: _ClassVar[int]
    HAS_FIRST_VIEW_FIELD_NUMBER: _ClassVar[int]
    REPLACEMENTS_FIELD_NUMBER: _ClassVar[int]
    order_version: int
    data: bytes
    shards: _containers.RepeatedScalarFieldContainer[int]
    view: bytes
    seed: int
    shuffle: bool
    bucket: bool
    tail: str
    pack: int
    pack_whole: bool
    epoch: int
    legs: _containers.RepeatedCompositeFieldContainer[Leg]
    whole_parts: _containers.RepeatedScalarFieldContainer[int]
    revision: int
    views: _containers.RepeatedCompositeFieldContainer[KnownView]
    has_first_view: bool
    replacements: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, order_version: _Optional[int] = ..., data: _Optional[bytes] = ..., shards: _Optional[_Iterable[int]] = ..., view: _Optional[bytes] = ..., seed: _Optional[int] = ..., shuffle: bool = ..., bucket: bool = ..., tail: _Optional[str] = ..., pack: _Optional[int] = ..., pack_whole: bool = ..., epoch: _Optional[int] = ..., legs: _Optional[_Iterable[_Union[Leg, _Mapping]]] = ..., whole_parts: _Optional[_Iterable[int]] = ..., revision: _Optional[int] = ..., views: _Optional[_Iterable[_Union[KnownView, _Mapping]]] = ..., has_first_view: bool = ..., replacements: _Optional[_Iterable[int]] = ...) -> None: ...

class KnownView(_message.Message):
    __slots__ = ("digest", "left_out", "counts")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    left_out: bytes
    counts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, digest: _Optional[bytes] = ..., left_out: _Optional[bytes] = ..., counts: _Optional[_Iterable[int]] = ...) -> None: ...

class Leg(_message.Message):
    __slots__ = ("world_size", "batch_sizes", "max_tokens", "buffer_size", "steps", "limits", "group_by", "step_lengths", "replacements", "narrowings")
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZES_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BUFFER_SIZE_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    GROUP_BY_FIELD_NUMBER: _ClassVar[int]
    STEP_LENGTHS_FIELD_NUMBER: _ClassVar[int]
    REPLACEMENTS_FIELD_NUMBER: _ClassVar[int]
    NARROWINGS_FIELD_NUMBER: _ClassVar[int]
    world_size: int
    batch_sizes: _containers.RepeatedScalarFieldContainer[int]
    max_tokens: int
    buffer_size: int
    steps: int
    limits: _containers.RepeatedCompositeFieldContainer[Limit]
    group_by: str
    step_lengths: str
    replacements: int
    narrowings: int
    def __init__(self, world_size: _Optional[int] = ..., batch_sizes: _Optional[_Iterable[int]] = ..., max_tokens: _Optional[int] = ..., buffer_size: _Optional[int] = ..., steps: _Optional[int] = ..., limits: _Optional[_Iterable[_Union[Limit, _Mapping]]] = ..., group_by: _Optional[str] = ..., step_lengths: _Optional[str] = ..., replacements: _Optional[int] = ..., narrowings: _Optional[int] = ...) -> None: ...

class Limit(_message.Message):
    __slots__ = ("name", "most", "multiple")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MOST_FIELD_NUMBER: _ClassVar[int]
    MULTIPLE_FIELD_NUMBER: _ClassVar[int]
    name: str
    most: int
    multiple: int
    def __init__(self, name: _Optional[str] = ..., most: _Optional[int] = ..., multiple: _Optional[int] = ...) -> None: ...

class RecipeCursor(_message.Message):
    __slots__ = ("seed", "packed", "step", "turns", "history", "sources", "rounds", "so_far", "whole", "weights", "revision", "steering", "ended")
    SEED_FIELD_NUMBER: _ClassVar[int]
    PACKED_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    TURNS_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    SO_FAR_FIELD_NUMBER: _ClassVar[int]
    WHOLE_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    STEERING_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    seed: int
    packed: bool
    step: int
    turns: int
    history: _containers.RepeatedScalarFieldContainer[int]
    sources: _containers.RepeatedCompositeFieldContainer[SourceState]
    rounds: _containers.RepeatedCompositeFieldContainer[Round]
    so_far: bytes
    whole: bytes
    weights: bytes
    revision: int
    steering: Steering
    ended: _containers.RepeatedCompositeFieldContainer[EndedRound]
    def __init__(self, seed: _Optional[int] = ..., packed: bool = ..., step: _Optional[int] = ..., turns: _Optional[int] = ..., history: _Optional[_Iterable[int]] = ..., sources: _Optional[_Iterable[_Union[SourceState, _Mapping]]] = ..., rounds: _Optional[_Iterable[_Union[Round, _Mapping]]] = ..., so_far: _Optional[bytes] = ..., whole: _Optional[bytes] = ..., weights: _Optional[bytes] = ..., revision: _Optional[int] = ..., steering: _Optional[_Union[Steering, _Mapping]] = ..., ended: _Optional[_Iterable[_Union[EndedRound, _Mapping]]] = ...) -> None: ...

class Steering(_message.Message):
    __slots__ = ("phase", "written", "weights", "round_steps")
    PHASE_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    ROUND_STEPS_FIELD_NUMBER: _ClassVar[int]
    phase: int
    written: bytes
    weights: _containers.RepeatedScalarFieldContainer[float]
    round_steps: int
    def __init__(self, phase: _Optional[int] = ..., written: _Optional[bytes] = ..., weights: _Optional[_Iterable[float]] = ..., round_steps: _Optional[int] = ...) -> None: ...

class SourceState(_message.Message):
    __slots__ = ("name", "data", "shards", "samples", "tokens", "earlier", "leftovers", "offset", "given", "advanced", "width", "room", "repackings", "prior", "wider", "promised", "removed", "left_out", "replacements", "passed_filters", "apart_from", "insertions", "appended", "first_block", "shares_with", "marks")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    EARLIER_FIELD_NUMBER: _ClassVar[int]
    LEFTOVERS_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    GIVEN_FIELD_NUMBER: _ClassVar[int]
    ADVANCED_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    ROOM_FIELD_NUMBER: _ClassVar[int]
    REPACKINGS_FIELD_NUMBER: _ClassVar[int]
    PRIOR_FIELD_NUMBER: _ClassVar[int]
    WIDER_FIELD_NUMBER: _ClassVar[int]
    PROMISED_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    REPLACEMENTS_FIELD_NUMBER: _ClassVar[int]
    PASSED_FILTERS_FIELD_NUMBER: _ClassVar[int]
    APART_FROM_FIELD_NUMBER: _ClassVar[int]
    INSERTIONS_FIELD_NUMBER: _ClassVar[int]
    APPENDED_FIELD_NUMBER: _ClassVar[int]
    FIRST_BLOCK_FIELD_NUMBER: _ClassVar[int]
    SHARES_WITH_FIELD_NUMBER: _ClassVar[int]
    MARKS_FIELD_NUMBER: _ClassVar[int]
    name: str
    data: bytes
    shards: int
    samples: int
    tokens: int
    earlier: _containers.RepeatedScalarFieldContainer[int]
    leftovers: _containers.RepeatedScalarFieldContainer[int]
    offset: int
    given: int
    advanced: int
    width: int
    room: int
    repackings: _containers.RepeatedScalarFieldContainer[int]
    prior: _containers.RepeatedScalarFieldContainer[int]
    wider: _containers.RepeatedCompositeFieldContainer[SourceState]
    promised: int
    removed: _containers.RepeatedScalarFieldContainer[int]
    left_out: bytes
    replacements: int
    passed_filters: _containers.RepeatedScalarFieldContainer[int]
    apart_from: _containers.RepeatedScalarFieldContainer[int]
    insertions: _containers.RepeatedScalarFieldContainer[int]
    appended: _containers.RepeatedScalarFieldContainer[int]
    first_block: bytes
    shares_with: _containers.RepeatedScalarFieldContainer[int]
    marks: _containers.RepeatedCompositeFieldContainer[Marks]
    def __init__(self, name: _Optional[str] = ..., data: _Optional[bytes] = ..., shards: _Optional[int] = ..., samples: _Optional[int] = ..., tokens: _Optional[int] = ..., earlier: _Optional[_Iterable[int]] = ..., leftovers: _Optional[_Iterable[int]] = ..., offset: _Optional[int] = ..., given: _Optional[int] = ..., advanced: _Optional[int] = ..., width: _Optional[int] = ..., room: _Optional[int] = ..., repackings: _Optional[_Iterable[int]] = ..., prior: _Optional[_Iterable[int]] = ..., wider: _Optional[_Iterable[_Union[SourceState, _Mapping]]] = ..., promised: _Optional[int] = ..., removed: _Optional[_Iterable[int]] = ..., left_out: _Optional[bytes] = ..., replacements: _Optional[int] = ..., passed_filters: _Optional[_Iterable[int]] = ..., apart_from: _Optional[_Iterable[int]] = ..., insertions: _Optional[_Iterable[int]] = ..., appended: _Optional[_Iterable[int]] = ..., first_block: _Optional[bytes] = ..., shares_with: _Optional[_Iterable[int]] = ..., marks: _Optional[_Iterable[_Union[Marks, _Mapping]]] = ...) -> None: ...

class Marks(_message.Message):
    __slots__ = ("beneath", "step", "start", "encoded", "ended", "length", "undelivered")
    BENEATH_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    ENCODED_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    UNDELIVERED_FIELD_NUMBER: _ClassVar[int]
    beneath: int
    step: int
    start: int
    encoded: bytes
    ended: int
    length: int
    undelivered: int
    def __init__(self, beneath: _Optional[int] = ..., step: _Optional[int] = ..., start: _Optional[int] = ..., encoded: _Optional[bytes] = ..., ended: _Optional[int] = ..., length: _Optional[int] = ..., undelivered: _Optional[int] = ...) -> None: ...

class EndedRound(_message.Message):
    __slots__ = ("round", "sources", "checksum")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    round: int
    sources: _containers.RepeatedCompositeFieldContainer[SourceState]
    checksum: int
    def __init__(self, round: _Optional[int] = ..., sources: _Optional[_Iterable[_Union[SourceState, _Mapping]]] = ..., checksum: _Optional[int] = ...) -> None: ...

class Round(_message.Message):
    __slots__ = ("first_step", "steps", "counts", "legs", "width", "hold", "bucket", "leg_step", "dithered", "narrowed")
    FIRST_STEP_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    LEGS_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    HOLD_FIELD_NUMBER: _ClassVar[int]
    BUCKET_FIELD_NUMBER: _ClassVar[int]
    LEG_STEP_FIELD_NUMBER: _ClassVar[int]
    DITHERED_FIELD_NUMBER: _ClassVar[int]
    NARROWED_FIELD_NUMBER: _ClassVar[int]
    first_step: int
    steps: int
    counts: _containers.RepeatedScalarFieldContainer[int]
    legs: _containers.RepeatedCompositeFieldContainer[Leg]
    width: int
    hold: int
    bucket: bool
    leg_step: int
    dithered: bool
    narrowed: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, first_step: _Optional[int] = ..., steps: _Optional[int] = ..., counts: _Optional[_Iterable[int]] = ..., legs: _Optional[_Iterable[_Union[Leg, _Mapping]]] = ..., width: _Optional[int] = ..., hold: _Optional[int] = ..., bucket: bool = ..., leg_step: _Optional[int] = ..., dithered: bool = ..., narrowed: _Optional[_Iterable[str]] = ...) -> None: ...
