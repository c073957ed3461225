"""The int64 records that Python writes and the compiled runner reads."""

# The one function that each object file exports.
ENTRY = "tercet_entry"

# A plan: a header, then one record for each step.
PLAN_STEPS, PLAN_POOL, PLAN_ARRAYS, PLAN_HEADER = range(4)
STEP_ENTRY, STEP_ARGUMENTS, STEP_ITEMS, STEP_CHUNKS, STEP_THREADS, STEP_WORDS = range(6)

# A workspace starts with the status, then the address of each base that pointers count from.
STATUS_FAILED, STATUS_INDEX, BASES = range(3)
BASE_ABSOLUTE, BASE_WORKSPACE, BASE_ARRAYS = range(3)

# The pool. Words that different threads write are a pair of cache lines apart.
LINE = 16
POOL_BUSY, POOL_JOBS, POOL_RELEASE, POOL_ACQUIRE = range(4)
POOL_OPEN_JOB, POOL_STEP, POOL_BASES, POOL_THREADS, POOL_RESTING = range(LINE, LINE + 5)
POOL_ACTIVE = 2 * LINE
POOL_SEATS = 3 * LINE
# One seat for each thread.
SEAT_NEXT_CHUNK, SEAT_ASLEEP, SEAT_LOCK = range(3)
