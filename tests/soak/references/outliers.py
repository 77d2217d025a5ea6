"""Which values of a row are outliers, by the rules of docs/ranking.md, one candidate at a time."""

import numpy as np


def _is_gap(inner, outer, count, least):
    return inner > 0 and outer > 1.001 * max(least, 1e4 ** (1 / max(count, 1))) * inner


def _about_zero(x):
    """The values below the first mask, for several magnitudes and for a single one."""
    sizes = np.where((x == 0) & (x.max() == 0), 1, np.abs(x))
    levels, repeats = np.unique(sizes[sizes > 0], return_counts=True)
    tied = repeats > 1
    tied[1:2] |= np.sum(sizes <= levels[:1].max(initial=0)) > 1
    ends = []
    for k in range(1, len(levels)):
        inner, outer, few = levels[k - 1], levels[k], len(levels) - k <= 3
        far, nonzero, plural = x[sizes > inner], k - (x.max() == 0), np.sum(sizes <= inner) > 1
        rare = _is_gap(inner, outer, k + tied[k], 4 if levels[-1] / 50.05 > inner else 10)
        large = inner <= 150 and outer >= 850
        ratio = [np.inf, 10, 4][int(inner < 50) + int(x.max() > 0)]
        mild = plural and far.max() < 0 and outer / (1.001 * ratio) > inner
        enough = (
            nonzero > 1
            or (few and (plural or far.max() < 0))
            or (nonzero == 1 and plural and levels[-1] / 2 < outer)
        )
        if outer >= 50 and ((rare and (k > 1 or few)) or ((large or mild) and enough)):
            ends.append(k)
    several = sizes < min((levels[k] for k in ends if k > 1), default=np.inf)
    return several, sizes <= (levels[0] if 1 in ends else -1)


def find(x):
    core, single = _about_zero(x)
    distinct, repeats = np.unique(x[core], return_counts=True)
    median = np.median(distinct)
    distances = np.sort(np.abs(distinct - median))
    for k in range(len(distinct) // 2 + 1, len(distinct)):
        count = k - 1 + (repeats[np.abs(distinct - median) <= distances[k - 1]] > 1).all()
        if count > 1 and _is_gap(distances[k - 1], distances[k], count, 50):
            core = core & (np.abs(x - median) < distances[k])
            break
    return ~(single if (single & core).any() else core)
