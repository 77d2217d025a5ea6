"""Passes over the squared Euclidean cost in up to three dimensions, in linear time.

With lengths in units of sqrt(eps), the Gaussian kernel has positive features on a lattice:

    exp(-|x - y|^2) = c sum over nodes s of exp(-2 |x - s|^2) exp(-2 |y - s|^2),

to a relative error that is the same for all pairs. So a pass spreads one cloud on the lattice and
gathers at the other. `tiles` groups the points in a `frame`, `windows` finds the nodes that each
group needs, and `sums` takes the products. `layout` puts those together where that pays, and
`cost` and `kernel` offer it to the solver.
"""
