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

static const struct read_advisor *read_advisor;

static inline void
operation_set_advisor(const struct read_advisor *advisor)
{
    read_advisor = advisor;
}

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

/* Whether the call can be made now. Sets errno to EAGAIN, for the caller to fail with. */
static bool
operation_ready_p(const struct operation *op)
{
    int fd = op->descriptor->fd;
    bool ready = readiness_probe(fd, op->direction) != 0 || (op->direction == POLLIN && terminal_times_out_p(fd));

    errno = EAGAIN;
    return ready;
}

/* For a descriptor in blocking mode, whose mode other processes may rely on.
 * Even when ready it can block, if it has little room or another process is
 * quicker. Returns false, with errno set, if there is no worker. */
static bool
operation_offload(struct operation *op, rb_blocking_function_t *function, void *argument, ssize_t *result)
{
    rb_hrtime_t deadline = operation_deadline(op);
    struct offload offload = {
        .scheduler = op->scheduler,
        .activity = "io",
        .target = op->io->self,
        .grace = READY_CALL_GRACE,
        .deadline = deadline == NO_DEADLINE ? 0 : deadline ? deadline : 1,
    };

    if (!descriptor_offload(&offload, op->descriptor, NULL, function, argument, result)) return false;
    if (*result < 0 && errno == EINTR && deadline <= rb_hrtime_now()) rb_raise(rb_eIOTimeoutError, "%s", op->timeout_message);
    return true;
}

/* Also true if it is in no line, or its line has been disbanded. */
static inline bool
operation_first_in_line_p(const struct operation *op)
{
    return !op->line || line_first(op->line) == &op->waiter || op->waiter.node.next == &op->waiter.node;
}

/* These two return false on timeout. */

static bool
operation_wait_for_turn(struct operation *op)
{
    struct task_wait wait = wait_new_event(op->scheduler, "io", op->io->self, operation_deadline(op));

    wait.events = op->direction;
    return wait_in_line(&op->waiter, &wait) == WAIT_WOKEN;
}

static inline bool
operation_wait_until_ready(struct operation *op)
{
    struct scheduler *s = op->scheduler;
    VALUE ready = override_call(s, HOOK_IO_WAIT, 3, (VALUE[]){op->io->self, INT2FIX(op->direction), op->io->timeout});

    if (UNLIKELY(!UNDEF_P(ready))) return RTEST(ready);

    struct readiness request = {op->descriptor, io_serial(op->io), op->direction, operation_deadline(op), op->io->self};
    return readiness_park(s, &request) != 0;
}

/* Call it after other tasks have run. Raises if one has closed the IO, and returns whether one has filled its read buffer. */
static inline bool
operation_overtaken_p(const struct operation *op)
{
    descriptor_check_open(op->descriptor, op->close_count);
    rb_io_check_closed(op->io);
    errno = EINTR;
    return op->fills_read_buffer && op->io->rbuf.len > 0;
}

/* Whether this read can park at once and miss nothing. The backend is level-triggered,
 * so if it watches this very file, it also reports what has arrived already. */
static inline bool
operation_may_skip_try_p(const struct operation *op)
{
    int kind = op->io->scheduling.file_kind;

    return op->receives && op->line && (kind == FILE_SOCKET || kind == FILE_PIPE) && !override_applies_p(op->scheduler, HOOK_IO_READ) &&
        descriptor_watched_p(op->descriptor, io_serial(op->io), POLLIN);
}

/* The plain read that a ready task will try next, since the backend has announced bytes and nothing else.
 * NULL if there is none, or if a second read of that socket is in line behind it. */
static inline struct plain_call *
operation_woken_read(const struct task *task)
{
    struct operation *op = io_of_task(task)->operation;
    const struct task_wait *wait = task_wait(task);

    if (!op || !op->plain.io || !op->line || !wait || wait->state != WAIT_WOKEN || wait->target != op->io->self) return NULL;
    if (!wait->watches || wait->watches->ready != POLLIN || op->direction != POLLIN) return NULL;

    bool plain = op->io->scheduling.file_kind == FILE_SOCKET && file_kind_fresh_p(op->io) && !override_applies_p(op->scheduler, HOOK_IO_READ);
    return plain && op->descriptor->close_count == op->close_count && !ccan_list_next(op->line, &op->waiter, node) ? &op->plain : NULL;
}

/* Returns as the system call did, which the call server has made. */
static inline ssize_t
operation_take_served(struct operation *op)
{
    op->plain.made = false;
    if (op->plain.result >= 0) return op->plain.result;

    errno = (int)-op->plain.result;
    return -1;
}

static inline ssize_t
operation_loop(struct operation *op)
{
    rb_hrtime_t delay = 0;

    for (bool fresh = true;; fresh = false) {
        bool first = operation_first_in_line_p(op);
        bool advised = fresh && first && read_advisor && operation_may_skip_try_p(op);

        if (first && !(advised && read_advisor->futile_p(op->scheduler, op->descriptor->fd))) {
            ssize_t result;

            op->plain.woken = !fresh;
            while ((result = op->plain.made ? operation_take_served(op) : op->attempt(op)) < 0 && errno == EINTR) {
                rb_thread_check_ints();
                if (operation_overtaken_p(op)) return -1;
            }

            bool failed = result < 0 && would_block_p(errno);
            if (advised) read_advisor->tried(op->scheduler, op->descriptor->fd, failed);
            if (!failed || op->once) return result;
        }

        if (op->unannounced && !fresh) {
            wait_back_off(op->scheduler, "io", op->io->self, &delay);
            operation_overtaken_p(op);
            if (operation_deadline(op) <= rb_hrtime_now()) rb_raise(rb_eIOTimeoutError, "%s", op->timeout_message);
        }

        bool in_time = first ? operation_wait_until_ready(op) : operation_wait_for_turn(op);
        if (op->plain.made) call_server->served(op->scheduler, &op->plain);
        if (operation_overtaken_p(op)) return -1;
        if (!in_time) rb_raise(rb_eIOTimeoutError, "%s", op->timeout_message);
    }
}

static inline void
operation_join_line(struct operation *op)
{
    struct scheduler *s = op->scheduler;

    /* An override of io_wait expects to see every wait. */
    if (op->unordered || op->once || override_applies_p(s, HOOK_IO_WAIT)) return;

    /* A finalizer or a hook must not queue up behind the call that it interrupted. */
    struct ccan_list_head *line = op->direction == POLLIN ? &op->descriptor->readers : &op->descriptor->writers;
    const struct waiter *first = line_first(line);
    if (first && (first->task == current_task(s) || task_wait(current_task(s)))) return;

    op->line = line;
    line_join(line, &op->waiter, current_task(s));
}

/* Raises for ETIMEDOUT, as rb_thread_io_blocking_call does. */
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
    rb_execution_context_t *ec = vm_running(scheduler_thread(s));
    VALUE scheduler = scheduler_object(s);
    enum ruby_tag_type state;
    volatile ssize_t result = -1;

    /* Give way before looking at the IO, which other tasks may close or read meanwhile. */
    bool paused = wait_checkpoint(s, AFTER_A_TURN);
    rb_io_check_closed(op->io);
    op->descriptor = descriptor_get(s, op->io->fd);
    op->close_count = op->descriptor->close_count;
    if (paused && operation_overtaken_p(op)) return -1;

    struct io_task *task = io_of_task(current_task(s));
    struct operation *outer = task->operation;

    task->operation = op;
    operation_join_line(op);
    vm_pin(ec);
    VM_PROTECT(ec, state, result = operation_loop(op));
    vm_unpin(ec);
    task->operation = outer;
    if (op->line) line_leave(op->line, &op->waiter);
    if (UNLIKELY(state != TAG_NONE && op->plain.made && op->direction == POLLIN) && !line_first(op->line)) call_server->abandoned(&op->plain);
    RB_GC_GUARD(scheduler);

    if (state != TAG_NONE) EC_JUMP_TAG(ec, state);
    return operation_result(result);
}
