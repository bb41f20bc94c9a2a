"""Turns a user's mods into a program, by calling them with stand-ins for their arguments.

Nothing is cached, so a mod always sees the current values of its globals and its closure. A call
costs a few microseconds for each op.
"""
