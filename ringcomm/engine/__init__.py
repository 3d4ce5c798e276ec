"""Runs collectives and messages over links: matching, progress, flow control and failure.

The engine is a state machine that never blocks. Whoever waits for it makes its progress. Other code
uses only the names that this module imports, and never the engine's lock, frames or connections.

Every call is started and then waited for. A collective is started by its `Plan`, and a message is a
`Send` or a `Receive`. What has not ended by then is a `Request`.
"""

from ringcomm.engine.call import Body, Call
from ringcomm.engine.communicator import WORLD, Communicator
from ringcomm.engine.completion import ENDED, Chain, Completion
from ringcomm.engine.context import SYNCHRONOUS, Tracer
from ringcomm.engine.copying import Copy
from ringcomm.engine.core import Engine
from ringcomm.engine.endpoint import Settings
from ringcomm.engine.faults import FORKED, Fault, MisfitError, describe_exception
from ringcomm.engine.first_done import wait_any
from ringcomm.engine.labels import HEAD, Arrival, check_fit, heading, write_label
from ringcomm.engine.messages import handshake
from ringcomm.engine.messages.envelope import OBJECT, Envelope
from ringcomm.engine.messages.receiving import Claim, Exchange, Probe, Receive
from ringcomm.engine.messages.sending import (
    Send,
    Skipped,
    array_content,
    object_content,
    send_envelope,
    transmit,
)
from ringcomm.engine.onesided import Exposed, Exposure
from ringcomm.engine.plan import ComposedPlan, Operation, Plan, Prepared, SchedulePlan, SlotsPlan
from ringcomm.engine.progress import BRIEF_SPIN, SPIN, refuse_nesting
from ringcomm.engine.request import ANY, Request, Status, blame, check_timeout
from ringcomm.engine.schedule import Extents, Schedule, Sizes, adjacent, apart, single, split_evenly
from ringcomm.engine.schedule import build as build_schedule
from ringcomm.engine.signature import Signature, Site, call_site, digest, locate
from ringcomm.engine.slots.executor import Program
from ringcomm.engine.slots.pieces import PieceProgram, Pieces
from ringcomm.engine.slots.supersteps import SuperstepProgram, Variant
from ringcomm.engine.transfer import Transfer, stream
from ringcomm.engine.waiting import (
    BLOCKING,
    ON_LOOP,
    Waiter,
    complete,
    next_turn,
    pause,
    until_ended,
)
