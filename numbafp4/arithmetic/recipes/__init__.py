"""The recipes that choose a block's scale. docs/formats.md states each as a formula.

Every backend takes the same steps, and knows no recipe by name:

1. `matrix = recipe.matrix(amax_bits)`, once for a matrix.
2. For each of the recipe's `candidates`, if it has any, add up `recipe.error` over the block in C order.
3. `scale, factor = recipe.choose(amax_bits, matrix, errors)`, once for a block; or `recipe.adopt`.
4. Encode `recipe.apply(x, factor)`. The *factor* takes a block's values to the range of its codes.
"""

import functools

from numbafp4.arithmetic.recipes import mx, nv, search
from numbafp4.arithmetic.recipes.base import Choice, Float32Scale, Matrix, Recipe
from numbafp4.formats import BlockFormat

__all__ = ["Choice", "Matrix", "Recipe", "recipe_for"]

# By the kind of scale, and then by the name that users give.
_RECIPES: dict[str, dict[str, type[Recipe]]] = {
    "float32": {"amax": Float32Scale, "search": search.Float32Search},
    "exponent": {
        "floor": mx.MxFloor,
        "rceil": mx.MxRceil,
        "even": mx.MxEven,
        "ceil": mx.MxCeil,
        "search": search.MxSearch,
    },
    "float": {
        "te": nv.TransformerEngine,
        "rceil": nv.NvRceil,
        "modelopt": nv.ModelOpt,
        "torchao": nv.TorchAo,
        "compressed-tensors": nv.CompressedTensors,
        "four-over-six": nv.FourOverSix,
        "search": search.NvSearch,
    },
}


@functools.cache
def recipe_for(format: BlockFormat, name: str, takes_global_scale: bool = False) -> Recipe:
    return _RECIPES[format.scale_kind][name](format, takes_global_scale)
