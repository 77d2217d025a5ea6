"""The transport problem in exact rational arithmetic, by successive shortest paths."""

from fractions import Fraction

import numpy as np


def exact_value(cost, a, b):
    """The optimum for these very floats, with b scaled to the mass of a; inf if no plan exists."""
    n, m = np.shape(cost)
    spare, lack = ([Fraction(float(w)) for w in weights] for weights in (a, b))
    scale = sum(spare) / sum(lack)
    lack = [w * scale for w in lack]
    allowed = [(i, j) for i, j in np.ndindex(n, m) if np.isfinite(cost[i][j])]
    price = {(i, j): Fraction(float(cost[i][j])) for i, j in allowed if spare[i] and lack[j]}
    flow = dict.fromkeys(price, Fraction(0))
    while any(spare):
        arcs = [(i, n + j, c) for (i, j), c in price.items()]
        arcs += [(n + j, i, -c) for (i, j), c in price.items() if flow[i, j]]
        distance, previous, changed = {i: Fraction(0) for i in range(n) if spare[i]}, {}, True
        while changed:
            changed = False
            for tail, head, c in arcs:
                if tail in distance and distance[tail] + c < distance.get(head, np.inf):
                    distance[head], previous[head], changed = distance[tail] + c, tail, True
        ends = [n + j for j in range(m) if lack[j] and n + j in distance]
        if not ends:
            return np.inf
        path = [min(ends, key=distance.get)]
        while path[-1] in previous:
            path.append(previous[path[-1]])
        forward = [(i, j - n) for j, i in zip(path[::2], path[1::2], strict=True)]
        backward = [(i, j - n) for i, j in zip(path[1::2], path[2::2], strict=False)]
        mass = min(spare[path[-1]], lack[path[0] - n], *(flow[pair] for pair in backward))
        spare[path[-1]] -= mass
        lack[path[0] - n] -= mass
        flow |= {pair: flow[pair] + mass for pair in forward}
        flow |= {pair: flow[pair] - mass for pair in backward}
    return sum(flow[pair] * price[pair] for pair in price)
