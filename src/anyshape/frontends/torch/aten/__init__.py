"""ATen operators in terms of ours, one family a file. One that is not here is decomposed by PyTorch, if it can be."""

from anyshape.frontends.torch.aten import (
    experts,
    layers,
    losses,
    ordering,
    pointwise,
    products,
    random,
    recurrent,
    reductions,
    sampling,
    spatial,
    structure,
    triangular,
)
from anyshape.frontends.torch.aten.table import TRANSLATIONS, Translation

__all__ = [
    "TRANSLATIONS",
    "Translation",
    "experts",
    "layers",
    "losses",
    "ordering",
    "pointwise",
    "products",
    "random",
    "recurrent",
    "reductions",
    "sampling",
    "spatial",
    "structure",
    "triangular",
]
