"""How each library is called.

Every function takes ``(problem, library, threshold, **setting)``, does what is not timed (copying
inputs, compiling), and returns the call that is. That call returns a dict for `problem.errors`; a
value that is itself callable serves the check alone and is evaluated after the clock stops.
Modules are imported on demand, so that a process holds only the library that it measures.
"""
