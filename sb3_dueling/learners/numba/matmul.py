"""
A single-threaded float32 matrix product for Numba kernels.

BLAS is a poor fit for small networks: it repacks both operands at each call, and from a modest size on it starts
threads, whose throughput drops when a second training shares the cores. Only a process-wide setting would stop that.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import boolean, float32, intp, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from sb3_dueling.jit import exact_kernel, shared_kernel, subroutine
from sb3_dueling.learners.numba.memory import allocate_scratch, get_address, view_floats

TILE_COLUMNS = 16
# A tile's sums fill 12 of AVX2's 16 registers, or 24 of NEON's 32. AVX-512 fits a wider tile.
_TILE_ROWS, _WIDE_TILE_COLUMNS = (8, 2 * TILE_COLUMNS) if "+avx512f" in get_host_cpu_features() else (6, TILE_COLUMNS)
_BLOCK_SIZE = 8  # the side length of the blocks that are copied in registers
_FLOAT = ir.FloatType()
_INDEX = ir.IntType(32)


def _build_pointer(builder: Any, address: Any, offset: Any, pointee: Any) -> Any:
    start = builder.inttoptr(address, ir.IntType(8).as_pointer())
    return builder.bitcast(builder.gep(start, [offset]), pointee.as_pointer())


def _build_shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INDEX, len(lanes)), lanes))


@intrinsic(prefer_literal=True)
def _multiply_panel(typing_context: Any, width: Any, operands: Any) -> Any:
    """``multiply_indexed`` for ``width`` adjacent columns. Unlike Numba's loops, it keeps a tile's sums in registers."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        left, row_offsets, depth_offsets, panel, pitch, out, out_offsets, accumulate = cgutils.unpack_tuple(
            builder, arguments[1]
        )
        row_offsets, depth_offsets, out_offsets = (
            context.make_array(operands[1])(context, builder, operand) for operand in (row_offsets, depth_offsets, out_offsets)
        )
        lanes = ir.VectorType(_FLOAT, width.literal_value)
        height = row_offsets.nitems
        index_type = left.type
        zeros = ir.Constant(lanes, None)

        def load_offset(table: Any, index: Any) -> Any:
            return builder.load(builder.gep(table.data, [index]))

        with cgutils.for_range_slice(builder, index_type(0), height, index_type(_TILE_ROWS)) as (first_row, _):
            tile = [builder.add(first_row, index_type(offset)) for offset in range(_TILE_ROWS)]
            row_validity = [builder.icmp_signed("<", row, height) for row in tile]
            # Rows past the end repeat the first one and are dropped, so that no height needs a special case.
            starts = [
                builder.add(left, load_offset(row_offsets, builder.select(is_valid, row, first_row)))
                for row, is_valid in zip(tile, row_validity, strict=True)
            ]
            sums = [cgutils.alloca_once_value(builder, zeros) for _ in tile]
            with cgutils.for_range(builder, depth_offsets.nitems) as loop:
                depth_offset = load_offset(depth_offsets, loop.index)
                factors = builder.load(_build_pointer(builder, panel, builder.mul(loop.index, pitch), lanes), align=4)
                for start, total in zip(starts, sums, strict=True):
                    scalar = builder.insert_element(
                        zeros, builder.load(_build_pointer(builder, start, depth_offset, _FLOAT)), _INDEX(0)
                    )
                    product = builder.fmul(
                        _build_shuffle(builder, scalar, scalar, [0] * lanes.count), factors, flags=["contract"]
                    )
                    builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
            for row, is_valid, total in zip(tile, row_validity, sums, strict=True):
                with builder.if_then(is_valid, likely=True):
                    destination = _build_pointer(builder, out, load_offset(out_offsets, row), lanes)
                    with builder.if_then(accumulate):
                        builder.store(builder.fadd(builder.load(total), builder.load(destination, align=4)), total)
                    builder.store(builder.load(total), destination, align=4)

    return types.void(width, operands), generate_code


@intrinsic(prefer_literal=True)
def _copy_block(typing_context: Any, transpose: Any, source: Any, source_pitch: Any, out: Any, out_pitch: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def build_row_pointers(address: Any, pitch: Any) -> list:
            lanes = ir.VectorType(_FLOAT, _BLOCK_SIZE)
            return [_build_pointer(builder, address, builder.mul(pitch, pitch.type(row)), lanes) for row in range(_BLOCK_SIZE)]

        rows = [builder.load(operand, align=4) for operand in build_row_pointers(*arguments[1:3])]
        half = _BLOCK_SIZE // 2
        interleaved = [lane + side for lane in range(_BLOCK_SIZE) for side in (0, _BLOCK_SIZE)]
        for _ in range(half.bit_length() if transpose.literal_value else 0):  # perfect shuffles compose to a transpose
            rows = [
                _build_shuffle(builder, rows[row], rows[row + half], lanes)
                for row in range(half)
                for lanes in (interleaved[:_BLOCK_SIZE], interleaved[_BLOCK_SIZE:])
            ]
        for row, destination in zip(rows, build_row_pointers(*arguments[3:]), strict=True):
            builder.store(row, destination, align=4)

    return types.void(transpose, *[types.intp] * 4), generate_code


@shared_kernel(float32[:, :], float32[:, ::1])
def copy_matrix(source: np.ndarray, out: np.ndarray) -> None:
    """``out[:height, :width] = source``, which is fast for a transposed one too."""
    height, width = source.shape
    row_stride, column_stride = source.strides
    pitch = out.strides[0]
    blocked_height = height - height % _BLOCK_SIZE
    blocked_width = width - width % _BLOCK_SIZE if row_stride == 4 or column_stride == 4 else 0
    for row in range(0, blocked_height, _BLOCK_SIZE):
        for column in range(0, blocked_width, _BLOCK_SIZE):
            block = get_address(source) + row * row_stride + column * column_stride
            destination = get_address(out) + row * pitch + column * 4
            if column_stride == 4:
                _copy_block(False, block, row_stride, destination, pitch)  # type: ignore[call-arg]
            else:
                _copy_block(True, block, column_stride, destination, pitch)  # type: ignore[call-arg]
    for column in range(blocked_width if blocked_height == height else 0, width):
        for row in range(blocked_height if column < blocked_width else 0, height):
            out[np.uintp(row), np.uintp(column)] = source[np.uintp(row), np.uintp(column)]


@subroutine
def _make_offsets(count: int, stride: int) -> np.ndarray:
    offsets = np.empty(count, np.intp)
    for index in range(count):
        offsets[index] = index * stride
    return offsets


@shared_kernel(intp, intp[::1], intp[::1], float32[:, :], intp, intp[::1], boolean, decorator=exact_kernel)
def multiply_indexed(
    left: int,
    row_offsets: np.ndarray,
    depth_offsets: np.ndarray,
    right: np.ndarray,
    out: int,
    out_offsets: np.ndarray,
    accumulate: bool,
) -> None:
    """
    ``matmul`` for matrices that are scattered in memory, as the patches of an image are.

    Element (i, k) of the left matrix is at the address ``left + row_offsets[i] + depth_offsets[k]``. Row i of the product
    starts at ``out + out_offsets[i]``. Rows that are accumulated may overlap.
    """
    depth, width = right.shape
    start = 0
    # Columns whose rows have a large stride would evict each other from the L1 cache, so they are packed.
    in_place = right.strides[1] == 4 and right.strides[0] <= 256
    panel = allocate_scratch(
        0 if in_place and width % TILE_COLUMNS == 0 else depth,
        _WIDE_TILE_COLUMNS if width >= _WIDE_TILE_COLUMNS else TILE_COLUMNS,
    )
    while start < width:
        count = _WIDE_TILE_COLUMNS if width - start >= _WIDE_TILE_COLUMNS else min(TILE_COLUMNS, width - start)
        columns = get_address(right) + 4 * start
        pitch = right.strides[0]
        target = out + 4 * start
        target_offsets = out_offsets
        accumulate_target = accumulate
        if count < TILE_COLUMNS:
            panel.fill(0)
            sums = allocate_scratch(len(row_offsets), TILE_COLUMNS)
            target = get_address(sums)
            target_offsets = _make_offsets(len(row_offsets), 4 * TILE_COLUMNS)
            accumulate_target = False
        if count < TILE_COLUMNS or not in_place:
            copy_matrix(right[:, start : start + count], panel)
            columns = get_address(panel)
            pitch = panel.strides[0]
        operands = (left, row_offsets, depth_offsets, columns, pitch, target, target_offsets, accumulate_target)
        if count > TILE_COLUMNS:
            _multiply_panel(_WIDE_TILE_COLUMNS, operands)  # type: ignore[call-arg]
        else:
            _multiply_panel(TILE_COLUMNS, operands)  # type: ignore[call-arg]
        if count < TILE_COLUMNS:
            for row in range(len(row_offsets)):
                out_row = view_floats(out + 4 * start + out_offsets[row], count)
                for lane in range(count):
                    out_row[lane] = sums[row, lane] + out_row[lane] if accumulate else sums[row, lane]
        start += count


@shared_kernel(float32[:, :], float32[:, :], float32[:, ::1], boolean)
def matmul(left: np.ndarray, right: np.ndarray, out: np.ndarray, accumulate: bool) -> None:
    """``out[:] = left @ right``, or ``out += left @ right``"""
    row_offsets = _make_offsets(len(left), left.strides[0])
    depth_offsets = _make_offsets(len(right), left.strides[1])
    multiply_indexed(
        get_address(left),
        row_offsets,
        depth_offsets,
        right,
        get_address(out),
        _make_offsets(len(out), out.strides[0]),
        accumulate,
    )
