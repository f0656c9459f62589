"""The names and sizes of weights in FP8 blocks."""

from typing import Final

FP8_TYPE: Final = "float8_e4m3fn"
FP8_BLOCK = 128
SCALES_SUFFIX = "_scale_inv"  # despite which a scale multiplies its block


def unpaired_message(name: str, partner: str) -> str:
    lacking = f"{partner!r} in {FP8_TYPE}" if name.endswith(SCALES_SUFFIX) else f"its scales, {partner!r}"
    return f"tensor {name!r} came without {lacking}; send both, or only the matrix, in 16 or 32 bits"
