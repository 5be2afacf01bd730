sources:
  web: ../version-1/tokens
  books:
    url: ../version-1/books
    where: label < 7
    truncate: 150
  short:
    url: ../version-1/phrases
    where:
      - [label, "==", 3]
      - {field: _length, op: ">", value: 1}
by: tokens
max_passes: {books: 40}
phases:
  - steps: 12
    weights: &early {web: 6, books: 3, short: 1}
  - tokens: 6e3
    weights: {<<: *early, web: 1}
    ramp: 8
    pack: 64
    batch_size: 3
