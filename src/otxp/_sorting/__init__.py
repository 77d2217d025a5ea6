"""Ranking and sorting as transport to increasing targets (Cuturi, Teboul and Vert, 2019).

`sample` checks and squashes the values, and `call` chooses targets. `matching` transports them,
softly or exactly, and `operators` reads the results off that plan. `quadrature` stands in for most
of the n default targets.
"""
