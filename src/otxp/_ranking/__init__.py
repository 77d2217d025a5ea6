"""Ranking and sorting as transport to increasing targets (Cuturi, Teboul and Vert, 2019).

Start at `operators`, where each operator chooses its targets and reads its result from the plan.

sample       the rows of values, and the squashes that bring them to (0, 1)
matching     the plan from the values to the targets, entropic or exact
quadrature   a few targets that stand in for the n default ones
isotonic     the other method, a projection on a permutahedron
outliers     finds the values that lie far from the rest of their row
ends         gives those, and infinite values, their exact places at the ends of the row
"""
