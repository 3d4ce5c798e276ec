"""Point-to-point messages, which match in order for each sender and tag.

A message starts with an *envelope*. A short message has its data in the same frame. The data of a
longer one follows as a stream, which is a transfer that goes on whether or not a call waits for it.

The loss of a third rank ends the receives that have not matched, and stops no stream. So a call
that raises for that loss has neither sent nor taken a message, and can be made again.

A signal handler may raise between any two calls. So the steps that a short message takes through
shared memory make no call between their first store and their last, and all others are shielded.
"""
