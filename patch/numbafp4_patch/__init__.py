"""List and rewrite the narrow-float instructions of a cubin: bytes in, bytes out."""

from numbafp4_patch.cubin import CubinError, architecture_of
from numbafp4_patch.instructions import Instruction, list_instructions
from numbafp4_patch.rewriting import Change, Patched, Rewrite, patch

__all__ = [
    "Change",
    "CubinError",
    "Instruction",
    "Patched",
    "Rewrite",
    "architecture_of",
    "list_instructions",
    "patch",
]
