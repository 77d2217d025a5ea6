"""The calls for the cases of `draw_forms`."""

import warnings

import otxp


def _circle(case, arrays):
    return {"value": otxp.wasserstein_distance(**arrays, **case.options)}


def _own_directions(case, arrays):
    return {"value": otxp.sliced_wasserstein_distance(**arrays, **case.options)}


def _gaussian_transport(case, arrays):
    L, M = arrays["factor_a"], arrays["factor_b"]
    found = otxp.gaussian_transport(arrays["mean_a"], L @ L.mT, arrays["mean_b"], M @ M.mT)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # `has_map` is judged.
        members = {name: getattr(found, name) for name in ("matrix", "offset", "has_map")}
    return {"value": found.distance} | members


def _free_barycenter(case, arrays):
    if case.how["listed"]:
        each = range(arrays["clouds"].shape[0])
        stacked = {"clouds", "a"} & {*arrays}
        arrays = arrays | {name: [arrays[name][k, ...] for k in each] for name in stacked}
    return {"value": otxp.free_barycenter(**arrays, **case.options)}


CALLS = {
    "circle": _circle,
    "own_directions": _own_directions,
    "gaussian_transport": _gaussian_transport,
    "free_barycenter": _free_barycenter,
}
