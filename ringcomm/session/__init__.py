"""A process's part in a job: ties the rendezvous, the transport and the engine together.

All of it runs on the backend's service loop, so it goes on while the caller is busy.
"""
