"""The program that talks to one tracker's or webhook's host. `tracking/processes.py` starts it.

It is a process of its own since the trackers' libraries block, take much memory, and look for credentials in
the environment and the home folder. It imports nothing else of Meshwright.
"""
