"""The cost model: what work takes on one core, in cycles and bytes. It is rough, and the same for every target.

A schedule counts the cycles of its own instructions and the bytes that it moves. `seconds` makes a time of them.
"""

# A core at about 3.3 GHz.
CYCLE_SECONDS = 0.3e-9
LINE_BYTES = 64
# The vector, and its float32 lanes, that are assumed where a decision should be alike on all targets.
TYPICAL_VECTOR_BYTES = 32
TYPICAL_LANES = TYPICAL_VECTOR_BYTES // 4
# Scalar code mostly waits for its own results, so few instructions overlap.
INSTRUCTION_CYCLES = 0.7
# For each lane of a vector whose elements are not neighbours in memory.
GATHER_CYCLES = 1.5
# The guess for a loop without a trip count.
UNKNOWN_TRIPS = 100

# Bytes a cycle: streamed through an outer cache, handed from one kernel to a later one, and copied in main memory.
STREAM_BANDWIDTH, ROUND_TRIP_BANDWIDTH, COPY_BANDWIDTH = 24, 16, 3
# Bytes a cycle that one core reads from main memory.
MEMORY_BANDWIDTH = 5
# For each byte that is read once more from beyond the core's own caches, beside arithmetic that hides some of it.
REREAD_CYCLES = 0.03

# The executor's own work for a task, and that with a small kernel's entry and first misses.
TASK_CYCLES, KERNEL_CYCLES = 67, 400
# With spinning workers: an event, which moves a small operand to another core's cache, and a fork with its join.
EVENT_CYCLES, FORK_CYCLES = 5000, 6700
# For a call of a foreign handler, or for devices to meet in one.
HANDLER_CYCLES = 3300
# Nothing is known of a foreign handler but its buffers. Most are dense linear algebra, which is slow for its size.
HANDLER_BYTE_CYCLES = 3.3


def seconds(cycles: float, streamed: float = 0, copied: float = 0) -> float:
    """Bytes that are streamed move while the cycles pass, and bytes that are copied move after them."""
    return (max(cycles, streamed / STREAM_BANDWIDTH) + copied / COPY_BANDWIDTH) * CYCLE_SECONDS
