"""flash-sinkhorn, which runs only on an NVIDIA GPU."""

from flash_sinkhorn import SamplesLoss

from ..arrays import bind

NO_CAP = 10_000


def streamed(p, library, threshold, backend, **setting):
    if backend == "multiscale":
        stop = {"tol": threshold}
    else:  # It stops on the largest move of a potential since the last check.
        stop = {"use_epsilon_scaling": False, "eps": p.eps, "n_iters": NO_CAP}
        stop |= {"threshold": threshold * p.eps}
    loss = SamplesLoss(blur=p.eps**0.5, backend=backend, potentials=True, **stop, **setting)

    def solve(x, y):
        return dict(zip("fg", loss(x, y), strict=True))

    return bind(library, p.dtype, solve, p.x, p.y)
