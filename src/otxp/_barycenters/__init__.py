"""Barycenters, on a given support or with points that may lie anywhere."""
