"""Runs plans over links: matching, progress, flow control and failure.

The engine is a state machine that never blocks, guarded by one lock and driven by whoever waits.
A *context* is a group's share of it. A *call* is one operation in a context, and runs *transfers*.
A transfer runs its plan once per segment, each run in a *lane*, several lanes at a time.
"""
