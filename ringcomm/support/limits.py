"""What ringcomm refuses past. Each limit is checked before the memory is allocated."""

KIB = 1 << 10
MIB = 1 << 20

FRAME = 4 * MIB
"""The payload of one frame on a data connection. Arrays of any size are cut into frames."""
STORE_KEY = 4 * KIB
STORE_VALUE = 16 * MIB
STORE_TOTAL = 1024 * MIB
"""All keys and values in one job's store."""
CONTROL_MESSAGE = 2 * STORE_VALUE + MIB
"""One message to or from the rendezvous server; `compare_set` carries two values."""
OBJECT = 1024 * MIB
"""One encoded object, not counting the data of the arrays in it."""
NESTING = 100
"""How deep the containers in an object go."""
DTYPE = 64 * KIB
"""The description of a structured dtype."""
SLOT_MEMORY = 256 * MIB
"""The slots that one process maps, for all its groups. Further groups use messages instead."""
WORLD_SIZE = 65536
LOCAL_RANKS = 1024
"""Processes that one `ringcomm run` or `spawn` starts."""
PENDING_CONNECTIONS = 1024
"""Connections to one listener that have not finished their handshake."""
TRACED_CALLS = 250_000
"""For each rank and generation. The launcher holds all of a trace in memory."""
HANDSHAKE_SECONDS = 10.0
