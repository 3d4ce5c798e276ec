"""Each operation, written once as a coroutine that takes its `Call`.

They check their arguments before anything is sent, choose an algorithm, and hand the engine flat
arrays. The async and the blocking group both make their methods from these.
"""
