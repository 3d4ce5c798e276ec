"""Runs prepared plans over links: matching, progress, flow control and failure.

The engine is a state machine that never blocks. Whoever waits for it makes its progress. Other code
uses only the names that this module imports, and never the engine's lock, frames or connections.

A `Communicator` caches each `Plan`. Starting one gives a `Call`, which has a place in the
order. The call launches transfers, and waits for each `EngineRequest` through its `Waiter`.
"""

from ringcomm.engine.background import Background, BackgroundCall
from ringcomm.engine.blocking import REFUSALS, guard, run_blocking, was_accepted
from ringcomm.engine.call import (
    Body,
    Call,
    Operation,
    Prepared,
    Site,
    Tracer,
    call_site,
    check_timeout,
    locate,
    then,
)
from ringcomm.engine.communicator import Communicator
from ringcomm.engine.core import WORLD, Engine
from ringcomm.engine.endpoint import Settings
from ringcomm.engine.faults import FORKED, Fault, describe_exception
from ringcomm.engine.onesided import Exposed, Exposure
from ringcomm.engine.plan import ANY, SHORT, Plan, Program, Signature, Steps, digest
from ringcomm.engine.plan_cache import sizes_for
from ringcomm.engine.point_to_point import Envelope, PostedReceive
from ringcomm.engine.point_to_point import describe as describe_message
from ringcomm.engine.program import SuperstepProgram, Variant
from ringcomm.engine.request import EngineRequest
from ringcomm.engine.schedule import Pieces, Schedule, adjacent, apart, single, split_evenly
from ringcomm.engine.schedule import build as build_schedule
from ringcomm.engine.slot_memory import SHORT_SLOT, SlotMemory
from ringcomm.engine.stats import Traffic
from ringcomm.engine.transfer import Transfer
from ringcomm.engine.waiting import BLOCKING, LoopWaiter, SimulatedWaiter, Waiter, complete
