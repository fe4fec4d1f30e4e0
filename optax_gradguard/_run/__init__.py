"""What is known about a run, on the host. A state goes through once, in this order:

1. `find`: our states in any tree, and their arrays.
2. `read`: those arrays into the `model`, as `_storage` reads a log into it. Both have `branching`
   work out where the run went back, and what happened at the steps that nobody recorded.
3. `views`: reports, statistics and the keys of loggers, which are made from the model alone.
"""
