"""Each operation, written once as a function that takes a communicator and prepares a call.

Preparing checks the arguments, finds the cached plan and has no side effect: it neither sends nor
touches the arrays' memory. Every route runs what these return: async, blocking, torch and GPU.
The methods in `ringcomm.calls` say what each does.
"""
