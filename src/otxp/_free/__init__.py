"""Barycenters whose points may lie anywhere (Cuturi and Doucet, 2014).

A step finds the plan from the points to each cloud, and moves each point to the mean of where its
mass goes. That never raises the objective. `exact` and `entropic` repeat it on a `problem`.
"""
