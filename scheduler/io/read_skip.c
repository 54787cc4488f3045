/* In a conversation, the first try to read is bound to fail every time. The
 * longer that goes on, the more of them are left out. A wrong guess only costs
 * a trip through the backend, whose reports are level-triggered. */

#define LONGEST_SKIP 31

static inline bool
read_skip_p(const struct operation *op)
{
    struct descriptor *descriptor = op->descriptor;

    if (!op->may_skip_read || !descriptor->reads_to_skip || scheduler_blocking_p(op->scheduler) || !TRICK(SKIP)) return false;

    descriptor->reads_to_skip--;
    return descriptor_watched_p(descriptor, io_serial(op->io), POLLIN);
}

static inline void
read_skip_learn(const struct operation *op, bool failed)
{
    struct descriptor *descriptor = op->descriptor;

    if (!op->may_skip_read) return;

    /* One or two failures are no pattern yet. */
    descriptor->reads_to_skip = failed ? descriptor->skip_length / 4 * 2 : 0;
    descriptor->skip_length = failed ? (descriptor->skip_length * 2 + 1) & (LONGEST_SKIP * 2 + 1) : 0;
}
