"""torchsort. Its ranks are our isotonic ones. Beside Sinkhorn's, its time is only listed."""

from torchsort import soft_rank

from ..arrays import bind


def ranks(p, library, threshold):
    def solve(x, cotangent):
        ranks = soft_rank(x, regularization_strength=1 / x.shape[-1])
        return {"value": (ranks * cotangent).sum(), "ranks": ranks}

    return bind(library, p.dtype, solve, p.x, p.cotangent, grad=True)
