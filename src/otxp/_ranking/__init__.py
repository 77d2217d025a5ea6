"""Ranking and sorting as transport to increasing targets (Cuturi, Teboul and Vert, 2019).

`call` chooses targets for the checked values. `matching` transports them, softly or exactly, and
`results` reads the answers off that plan. `quadrature` stands in for most of the n default targets.
Converged ranks have a shorter way, in `means`. `isotonic` is the other method, which projects on a
permutahedron by `pooling`. `ends` places the infinite values, and `outliers` the far finite ones.
"""
