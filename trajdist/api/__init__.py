"""The Python API, with one function for each command. The `trajdist` package exports them all.

Each function has its command's option names, returns its result, and raises `TrajdistError` for
any failure that the user can correct. The functions can be called repeatedly and in any order in
one process. They install no signal handlers, and they restore PyTorch's global state.

No module here imports PyTorch at the top level, so that invalid arguments are reported quickly.
"""
