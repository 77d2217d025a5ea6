"""Answers computed without otxp, in long double or exactly, for one problem at a time."""
