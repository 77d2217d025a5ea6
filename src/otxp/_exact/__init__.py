"""Transport without regularisation, and what is read from its solutions.

- `solve.py` is the way in for `emd`. It takes a batch to the host and chooses each problem's route.
- `simplex/` is the solver, `presolve.py` guesses its duals, and `lp.py` is an independent check.
- `partial.py` and `clouds.py` turn partial problems and large clouds into ordinary ones.
- `vertex.py` is the solvers' answer, and `coupling.py` reads plans and derivatives from it.
- `assignment.py` is the way in for `assign`. `augmenting.py` solves it, and `emd` for even weights.
- `auction.py` finds a start for those paths and for the simplex alike.
- `line.py` is transport in one dimension.
- `certificate.py` bounds the exact value from any solution.
"""
