"""Jonker and Volgenant's method, from the package lap or from lapx."""

import lap

from ..arrays import bind_pairing


def square(p, library, threshold):
    return lambda: {"columns": lap.lapjv(p.cost)[1]}


def minibatch(p, library, threshold):
    return bind_pairing(p, lambda cost: lap.lapjv(cost)[1])
