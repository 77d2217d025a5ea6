"""The kinds of cost, each a `Cost` in portable code.

- `dense`: a stored matrix. `sharded` spreads its rows over processes.
- `computed`: the base of costs that are streamed: never stored, but computed again in each pass,
  a tile of rows at a time.
- `streamed`: such a cost between two point clouds, under one of the `metrics`. `cloud` chooses
  between that, a matrix and a lattice.
- `lattice`: passes over a large cloud in linear time, from `lattice_layout` and `lattice_sums`.
- `grid`: passes over a grid one axis at a time, from `grid_sums`.
- `sparse`: a list of allowed pairs.

`coarse` offers a cheaper problem to start from, and `scale` gives the unit of the default eps.
"""
