/* A call on a descriptor that may have to wait: try it, park, and try again.
 *
 * Tasks that want the same direction of one descriptor form a line, and only
 * the first one tries. So they are served in order, and one event wakes one
 * of them rather than all.
 */

#include <termios.h>

/* A descriptor that was just found ready nearly always answers at once. Waiting
 * that long keeps `puts` to a terminal from switching fibers. */
#define READY_CALL_GRACE (2 * RB_HRTIME_PER_MSEC)

#define LONGEST_SKIP 31

struct operation {
    struct scheduler *scheduler;
    struct rb_io *io;
    int direction; /* POLLIN or POLLOUT; 0 for connect(2), which nothing announces */
    int flags;     /* RB_BUILTIN_IO_* */
    ssize_t (*attempt)(struct operation *); /* fails with EAGAIN rather than block the thread */
    rb_blocking_function_t *function;
    void *argument;
    const char *timeout_message;
    bool fills_read_buffer;
    bool unordered;     /* needs no place in line */
    bool may_skip_read;

    struct descriptor *descriptor;
    unsigned int close_count;
    rb_hrtime_t deadline;
    bool has_deadline;
    struct ccan_list_head *line;
    struct place place;
};

static rb_hrtime_t
operation_deadline(struct operation *op)
{
    if (!op->has_deadline) op->deadline = deadline_from_interval(op->io->timeout);
    op->has_deadline = true;
    return op->deadline;
}

/* With VMIN at 0, a read returns in time although the terminal is never ready. */
static bool
terminal_times_out_p(int fd)
{
    struct termios mode;

    return tcgetattr(fd, &mode) == 0 && !(mode.c_lflag & ICANON) && mode.c_cc[VMIN] == 0;
}

/* For a descriptor in blocking mode, whose mode other processes may rely on.
 * Even when ready it can block, if it has little room or another process is
 * quicker. Returns false if no worker is free, and the call was not made. */
static bool
operation_try_in_worker(struct operation *op, ssize_t *result)
{
    struct offload offload = {
        .scheduler = op->scheduler,
        .kind = WAIT_IO,
        .target = op->io->self,
        .uses = {{.descriptor = op->descriptor}},
        .grace = READY_CALL_GRACE,
    };
    rb_hrtime_t deadline = operation_deadline(op);
    int fd = op->descriptor->fd;

    if (op->direction && readiness_probe(fd, op->direction) == 0 && !(op->direction == POLLIN && terminal_times_out_p(fd))) {
        errno = EAGAIN;
        *result = -1;
        return true;
    }

    /* Parking would kill the fiber, and lose its last words. */
    if (op->direction && op->scheduler->phase == PHASE_ABORTING) return false;

    offload.deadline = deadline ? deadline : 1;
    if (!offload_system_call(&offload, LANE_WAIT, op->function, op->argument, result)) return false;
    if (*result < 0 && errno == EINTR && deadline <= rb_hrtime_now()) rb_raise(rb_eIOTimeoutError, "%s", op->timeout_message);
    return true;
}

/* An attempt for any call that heeds O_NONBLOCK. */
static ssize_t
operation_attempt_by_mode(struct operation *op)
{
    ssize_t result;

    if (!(op->flags & RB_BUILTIN_IO_DONTWAIT) && blocking_mode_p(op->descriptor->fd) && operation_try_in_worker(op, &result)) {
        return result;
    }
    return (ssize_t)op->function(op->argument);
}

static inline bool
operation_first_in_line_p(const struct operation *op)
{
    return !op->line || ccan_list_top(op->line, struct place, node) == &op->place;
}

/* These two return false on timeout. */

static bool
operation_wait_for_turn(struct operation *op)
{
    struct task_wait wait = wait_new(op->scheduler, WAIT_IO, op->io->self, operation_deadline(op));

    wait.events = op->direction;
    op->place.wait = &wait;
    bool woken = wait_park(op->scheduler, &wait) == WAIT_WOKEN;
    op->place.wait = NULL;
    return woken;
}

static inline bool
operation_wait_until_ready(struct operation *op)
{
    struct scheduler *s = op->scheduler;

    if (UNLIKELY(hook_overridden_p(s, HOOK_IO_WAIT))) {
        return RTEST(rb_funcall(s->self, hook_ids[HOOK_IO_WAIT], 3, op->io->self, INT2FIX(op->direction), op->io->timeout));
    }

    struct readiness request = {op->descriptor, io_serial(op->io), op->direction, operation_deadline(op), WAIT_IO, op->io->self};
    return readiness_park(s, &request) != 0;
}

/* In a conversation, the first try to read is bound to fail every time. The
 * longer that goes on, the more of them are left out. A wrong guess only costs
 * a trip through the backend. */
static inline bool
operation_skip_read_p(const struct operation *op)
{
    struct descriptor *descriptor = op->descriptor;

    if (!op->may_skip_read || !descriptor->reads_to_skip) return false;

    descriptor->reads_to_skip--;
    return descriptor_watched_p(descriptor, io_serial(op->io), POLLIN);
}

static inline void
operation_note_first_read(const struct operation *op, bool failed)
{
    struct descriptor *descriptor = op->descriptor;

    if (!op->may_skip_read) return;

    /* One or two failures are no pattern yet. */
    descriptor->reads_to_skip = failed ? descriptor->skip_length / 4 * 2 : 0;
    descriptor->skip_length = failed ? (descriptor->skip_length * 2 + 1) & (LONGEST_SKIP * 2 + 1) : 0;
}

/* Other tasks have run. Returns whether one of them did our work. */
static inline bool
operation_overtaken_p(const struct operation *op)
{
    descriptor_check_open(op->descriptor, op->close_count);
    rb_io_check_closed(op->io);
    errno = EINTR;
    return op->fills_read_buffer && op->io->rbuf.len > 0;
}

static inline ssize_t
operation_loop(struct operation *op)
{
    for (bool fresh = true;; fresh = false) {
        bool first = operation_first_in_line_p(op);

        if (first && !(fresh && operation_skip_read_p(op))) {
            ssize_t result;

            while ((result = op->attempt(op)) < 0 && errno == EINTR) rb_thread_check_ints();

            bool would_block = result < 0 && would_block_p(errno);
            if (fresh) operation_note_first_read(op, would_block);
            if (!would_block || op->flags & RB_BUILTIN_IO_ONCE) return result;
        }

        bool in_time = first ? operation_wait_until_ready(op) : operation_wait_for_turn(op);
        if (operation_overtaken_p(op)) return -1;
        if (!in_time) rb_raise(rb_eIOTimeoutError, "%s", op->timeout_message);
    }
}

static inline void
operation_join_line(struct operation *op)
{
    struct scheduler *s = op->scheduler;

    /* An override of io_wait expects to see every wait. */
    if (op->unordered || op->flags & RB_BUILTIN_IO_ONCE || hook_overridden_p(s, HOOK_IO_WAIT)) {
        op->may_skip_read = false;
        return;
    }

    /* A finalizer or a hook must not queue up behind the call that it interrupted. */
    struct ccan_list_head *line = op->direction == POLLIN ? &op->descriptor->readers : &op->descriptor->writers;
    const struct place *first = ccan_list_top(line, struct place, node);
    if (first && (first->task == s->current || s->current->wait)) return;

    op->line = line;
    op->place.task = s->current;
    ccan_list_add_tail(line, &op->place.node);
}

static inline void
operation_leave_line(struct operation *op)
{
    if (!op->line) return;

    bool was_first = operation_first_in_line_p(op);
    ccan_list_del(&op->place.node);
    if (was_first) place_wake(op->scheduler, ccan_list_top(op->line, struct place, node));
}

/* As rb_thread_io_blocking_call treats it. */
static inline ssize_t
operation_result(ssize_t result)
{
    if (result < 0 && errno == ETIMEDOUT) rb_raise(rb_eIOTimeoutError, "Blocking operation timed out!");
    return result;
}

/* Returns as the system call does. EINTR asks io_fillbuf to look at its buffer again. */
static ssize_t
operation_perform(struct operation *op)
{
    struct scheduler *s = op->scheduler;
    rb_execution_context_t *ec = s->thread->ec;
    VALUE scheduler = s->self;
    enum ruby_tag_type state;
    volatile ssize_t result = -1;

    rb_io_check_closed(op->io);
    op->descriptor = descriptor_get(s, op->io->fd);
    op->close_count = op->descriptor->close_count;
    if (wait_checkpoint(s) && operation_overtaken_p(op)) return -1;

    operation_join_line(op);
    EC_PUSH_TAG(ec);
    if ((state = EC_EXEC_TAG()) == TAG_NONE) result = operation_loop(op);
    EC_POP_TAG();
    operation_leave_line(op);
    RB_GC_GUARD(scheduler);

    if (state != TAG_NONE) EC_JUMP_TAG(ec, state);
    return operation_result(result);
}

VALUE
rb_builtin_scheduler_io_call(struct rb_io *io, rb_blocking_function_t *function, void *argument, int direction, int flags)
{
    bool reading = direction == RUBY_IO_READABLE;
    struct operation op = {
        .scheduler = current_scheduler(),
        .io = io,
        .direction = direction,
        .flags = flags,
        .attempt = operation_attempt_by_mode,
        .function = function,
        .argument = argument,
        .timeout_message = reading ? "Timed out waiting for IO to become readable!" : "Timed out waiting for IO to become writable!",
        .may_skip_read = reading && flags & RB_BUILTIN_IO_DONTWAIT,
    };

    return (VALUE)operation_perform(&op);
}
