"""The tools that work in a running sandbox. `dispatch` finds a tool's method by its name.

They change no state of the environment. They may import `transfer`, and never `task`.
"""
