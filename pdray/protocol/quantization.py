"""How a matrix in FP8 is divided into blocks, and which of their scales a rank holds."""

from typing import Final

from pdray.protocol.parameters import Cut, ParameterSpec, Source, TensorSpec, owned, uncut

FP8_TYPE: Final = "float8_e4m3fn"
FP8_BLOCK = 128
SCALES_SUFFIX = "_scale_inv"  # despite which a scale multiplies its block


def blocks_in(size: int) -> int:
    return -(-size // FP8_BLOCK)


def matrix_of(tensor: TensorSpec) -> tuple[str, int]:
    """The matrix whose blocks a tensor has, and its first row there. Slices share one, but each expert is its own."""
    match tensor.source:
        case Source(name, (_, _), (slice() as rows,)):
            return name, rows.start
    return tensor.name, 0


def scales_for(parameter: ParameterSpec) -> ParameterSpec:
    """One tensor for each matrix that the parameter draws on."""
    scales = {}
    for tensor in parameter.tensors:
        (matrix, _), (rows, columns) = matrix_of(tensor), map(_in_blocks, tensor.cuts)
        source = None
        if tensor.source and matrix != tensor.name:
            rows = uncut(blocks_in(tensor.source.shape[0]))
        elif tensor.source:
            source = _fused_scales(tensor.source)
        scales[matrix] = TensorSpec(matrix + SCALES_SUFFIX, (rows, columns), source)
    return ParameterSpec(parameter.name + SCALES_SUFFIX, tuple(scales.values()), parameter.stack, dtype="float32")


def unpaired_message(name: str, partner: str) -> str:
    lacking = f"{partner!r} in {FP8_TYPE}" if name.endswith(SCALES_SUFFIX) else f"its scales, {partner!r}"
    return f"tensor {name!r} came without {lacking}; send both, or only the matrix, in 16 or 32 bits"


def _in_blocks(cut: Cut) -> Cut:
    """If any rank's part cuts a block, all ranks hold all scales, which are few."""
    blocks = blocks_in(cut.total)
    if len(cut.held) in (0, cut.total):
        return owned(blocks, bool(cut.held), cut.ways)
    if cut.total % (cut.ways * FP8_BLOCK):
        return uncut(blocks)
    return Cut(range(cut.held.start // FP8_BLOCK, cut.held.stop // FP8_BLOCK), blocks, cut.ways)


def _fused_scales(fused: Source) -> Source | None:
    """There are none if a block of the fused matrices would span two of their parts."""
    (experts, height, width), (expert, rows) = fused.shape, fused.place
    assert isinstance(rows, slice)
    if rows.stop - rows.start < height and (rows.stop - rows.start) % FP8_BLOCK:
        return None
    place = expert, slice(rows.start // FP8_BLOCK, blocks_in(rows.stop))
    return Source(fused.name + SCALES_SUFFIX, (experts, blocks_in(height), blocks_in(width)), place)
