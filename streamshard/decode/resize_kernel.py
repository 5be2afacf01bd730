"""A Triton kernel that crops, scales and flips a batch of images of any sizes in one launch.

Its filter is Pillow's antialiased bilinear one: a triangle that is as wide as two pixels of the source or of the
result, whichever are larger. A row of `table` describes one image, in the order of the loads below.
"""

import triton
import triton.language as tl

COLUMNS = 12


@triton.jit
def resize(table, out, height, width, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    """Each program makes `BLOCK` pixels of one row of one result."""
    entry = table + tl.program_id(0) * COLUMNS
    y = tl.program_id(1) + tl.full([BLOCK], 0, tl.int32)
    x = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)

    pixels = tl.load(entry).to(tl.pointer_type(tl.uint8))
    channel_stride, row_stride, column_stride = tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
    source_height, source_width = tl.load(entry + 4).to(tl.int32), tl.load(entry + 5).to(tl.int32)
    step_y = source_height / tl.load(entry + 6).to(tl.float32)
    step_x = source_width / tl.load(entry + 7).to(tl.float32)
    window_top, window_left = tl.load(entry + 8).to(tl.int32), tl.load(entry + 9).to(tl.int32)
    flip, place = tl.load(entry + 10).to(tl.int32), tl.load(entry + 11)

    center_y = (window_top + y + 0.5) * step_y
    center_x = (window_left + x + flip * (width - 1 - 2 * x) + 0.5) * step_x
    reach_y, reach_x = tl.maximum(step_y, 1.0), tl.maximum(step_x, 1.0)
    top, left = (center_y - reach_y + 0.5).to(tl.int32), (center_x - reach_x + 0.5).to(tl.int32)

    red = tl.full([BLOCK], 0, tl.float32)
    green = tl.full([BLOCK], 0, tl.float32)
    blue = tl.full([BLOCK], 0, tl.float32)
    total = tl.full([BLOCK], 0, tl.float32)
    for down in range((2 * reach_y + 1).to(tl.int32)):
        for across in range((2 * reach_x + 1).to(tl.int32)):
            row, column = top + down, left + across
            inside = (column >= 0) & (column < source_width) & (row >= 0) & (row < source_height)
            weight_y = tl.maximum(1 - tl.abs(row + 0.5 - center_y) / reach_y, 0.0)
            weight_x = tl.maximum(1 - tl.abs(column + 0.5 - center_x) / reach_x, 0.0)
            weight = tl.where(inside, weight_y * weight_x, 0.0)
            pixel = pixels + row * row_stride + column * column_stride
            red += weight * tl.load(pixel, inside, 0).to(tl.float32)
            green += weight * tl.load(pixel + channel_stride, inside, 0).to(tl.float32)
            blue += weight * tl.load(pixel + 2 * channel_stride, inside, 0).to(tl.float32)
            total += weight

    total = tl.maximum(total, 1e-9)  # It is 0 past the end of the row.
    target = out + (place * 3 * height + y) * width + x
    tl.store(target, (red / total + 0.5).to(tl.uint8), x < width)
    tl.store(target + height * width, (green / total + 0.5).to(tl.uint8), x < width)
    tl.store(target + 2 * height * width, (blue / total + 0.5).to(tl.uint8), x < width)
