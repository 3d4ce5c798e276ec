"""What a frame can be."""

from typing import Final

DATA: Final = 1
"""One message of a transfer, sent on credit."""
OFFER: Final = 2
"""Stands for a message that there was no credit for, or that can be read where it lies."""
INVITE: Final = 3
"""Asks for a message that was offered or is paced, once its receive is posted."""
INVITED: Final = 4
"""The message that was asked for."""
CREDIT: Final = 5
"""Only gives credit back, as any frame can."""
LETTER: Final = 6
"""Starts a point-to-point message with tag `step`."""
REQUEST: Final = 7
"""Asks the handler numbered `step` to act, with no call on its side."""
FAULT: Final = 8
"""A context has failed."""
LOSS: Final = 9
"""A rank is lost."""
PING: Final = 10
"""Asks for any frame in return."""
GOODBYE: Final = 11
"""The last frame from a rank that leaves cleanly."""
TAKEN: Final = 12
"""An offered message has been read where it lay, so it need not be sent."""
