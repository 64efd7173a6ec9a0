"""Reductions, and the operators that would hand a tensor's value to Python."""

from __future__ import annotations

from typing import Any

from anyshape.frontends.torch.aten.table import TRANSLATIONS, ours, same_as_ours, translates
from anyshape.tensor import DType, Tensor
from anyshape.tensor.core import needs_data

same_as_ours(
    "all amax amin any argmax argmin count_nonzero cumsum.default "
    "log_softmax logsumexp mean prod softmax std.correction sum "
    "trace var.correction"
)

TRANSLATIONS.update(
    {
        "max.default": ours("amax"),
        "min.default": ours("amin"),
        "max.dim": lambda x, dim, keepdim=False: (x.amax(dim, keepdim), x.argmax(dim, keepdim)),
        "min.dim": lambda x, dim, keepdim=False: (x.amin(dim, keepdim), x.argmin(dim, keepdim)),
        "aminmax": lambda x, dim=None, keepdim=False: (x.amin(dim, keepdim), x.amax(dim, keepdim)),
        "var_mean.correction": lambda x, dim=None, correction=None, keepdim=False: (
            x.var(dim, correction=correction, keepdim=keepdim),
            x.mean(dim, keepdim),
        ),
        "std_mean.correction": lambda x, dim=None, correction=None, keepdim=False: (
            x.std(dim, correction=correction, keepdim=keepdim),
            x.mean(dim, keepdim),
        ),
    }
)


@translates("linalg_vector_norm", "norm.Scalar", "norm.ScalarOpt_dim")
def _norm(x: Tensor, p: Any = None, dim: Any = None, keepdim: bool = False, dtype: DType | None = None) -> Tensor:
    return x.to(dtype=dtype).norm(2 if p is None else p, dim, keepdim)


TRANSLATIONS["item"] = TRANSLATIONS["_local_scalar_dense"] = Tensor.item


@translates("is_nonzero", "equal", "allclose")
def _python_value(*args: Any, **kwargs: Any) -> None:
    raise needs_data("turning a tensor into a Python value")
