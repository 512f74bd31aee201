"""The work of each command, between the public functions and `evaluation`.

The commands are in a package of their own because `stablab.sweep` and the like are functions.
"""
