"""Exact transport: the LP reference, the network simplex, the line, and certificates."""
