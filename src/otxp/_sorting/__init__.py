"""Ranking and sorting as transport to increasing targets (Cuturi, Teboul and Vert, 2019).

`sample` checks and squashes the values. `matching` transports them, softly or exactly. `operators`
reads the results off that plan, with `quadrature` standing in for most of the n default targets.
"""
