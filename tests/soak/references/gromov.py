"""The Gromov-Wasserstein energy from its definition, with all four indices."""

import numpy as np


def losses(cx, cy):
    """(cx_ik - cy_jl)^2, indexed by i, j, k, l."""
    return (cx[:, None, :, None] - cy[None, :, None, :]) ** 2


def energy(cx, cy, plan):
    return np.einsum("ijkl,ij,kl->", losses(cx, cy), plan, plan)


def gradient(cx, cy, plan):
    terms = losses(cx, cy)
    return np.einsum("ijkl,kl->ij", terms, plan) + np.einsum("klij,kl->ij", terms, plan)


def by_cx(cx, cy, plan):
    """The derivative of the energy for cx, at a fixed plan."""
    return 2 * np.einsum("ijkl,ij,kl->ik", cx[:, None, :, None] - cy[None, :, None, :], plan, plan)


def within(x, metric="sqeuclidean"):
    steps = x[:, None] - x
    return np.abs(steps).sum(-1) if metric == "cityblock" else (steps**2).sum(-1)
