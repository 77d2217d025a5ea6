"""Input validation. All input is converted and checked here, once, and inner code trusts it.

Each kind of argument is checked in one file, for all functions:

- `arrays`: the library, device and dtype of a call, and its batch axes;
- `casts`: that a cast to that dtype keeps what tells points or costs apart;
- `labels`: pandas labels that differ in order;
- `options`: plain numbers, choices among strings, and the stopping rule;
- `weights`, and `points`;
- `costs`, `sparse` and `grid`: the other forms in which a cost is given.

`problem` puts a cost and two weights together as a `Problem`, and `entropic` adds eps and rho.
`precision` poses it again in float64 if rounding would spoil its plan. The remaining files do the
same as `problem` for the arguments of one family of functions each, and `plain` is a shortcut for
small exact problems.
"""
