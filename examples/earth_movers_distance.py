"""
The earth mover's distance
==========================

How much work does it take to turn one set of piles into another? This lesson goes from the piles to
a cost matrix, to a linear program, to the plan that solves it.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import linprog

import otxp
import otxp.plot

# %%
# Five piles of earth stand at the positions ``x`` with the masses ``a``. We want four piles at
# ``y`` with the masses ``b``. Both sides hold the same total.

x, a = np.array([0.0, 1.0, 2.0, 3.0, 4.0]), np.array([0.1, 0.3, 0.35, 0.15, 0.1])
y, b = np.array([5.0, 6.0, 7.0, 9.0]), np.array([0.2, 0.4, 0.1, 0.3])

_, ax = plt.subplots(figsize=(6, 2.5), layout="constrained")
ax.bar(x, a, label="source")
ax.bar(y, b, label="target")
ax.set(xlabel="position", ylabel="mass")
ax.legend(loc="upper left")

# %%
# Moving a unit of earth from source i to target j costs ``C[i, j]``: here, the squared distance.

C = (x[:, None] - y) ** 2
otxp.plot.cost(C)

# %%
# A plan ``P`` says how much goes from each source to each target. Its rows must sum to ``a`` and
# its columns to ``b``, and its work is ``(P * C).sum()``. All of that is linear in ``P``, so any
# linear programming solver finds the least work.

n, m = C.shape
row_sums, column_sums = np.kron(np.eye(n), np.ones(m)), np.kron(np.ones(n), np.eye(m))
program = linprog(C.ravel(), A_eq=np.vstack([row_sums, column_sums]), b_eq=np.concatenate([a, b]))
print(f"linear program: {program.fun:.4f}")

# %%
# `otxp.emd` solves the same program with a method that is made for it. The least work is the earth
# mover's distance. The plan is sparse: it uses at most n + m - 1 of the pairs.

solution = otxp.emd(C, a, b)
print(f"otxp.emd:       {solution.value:.4f}")

_, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
otxp.plot.plan(solution, ax=left).set_title("The plan, with its row and column sums")
otxp.plot.piles(solution, x, y, ax=right).set_title("Earth coloured by where it goes")
plt.show()

# sphinx_gallery_thumbnail_number = 3
