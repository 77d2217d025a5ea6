"""The door. All input is converted and checked here, once, and the code behind it trusts it.

`convert` brings arguments to one library, device and dtype. `problem` makes a `Problem` of a cost
in any `Form` and two weights. The other files hold the checks for one kind of argument each.
"""
