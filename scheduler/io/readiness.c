/* Waiting until one descriptor is ready. */

/* From poll(2)'s bits to Ruby's, as rb_thread_wait_for_single_fd maps them. */
static inline int
readiness_of(int revents)
{
    int events = revents & ALL_EVENTS;

    if (revents & (POLLHUP | POLLERR)) events |= POLLIN;
    if (revents & POLLERR) events |= POLLOUT;
#ifndef __linux__
    if (revents & POLLHUP) events |= POLLOUT; /* the BSDs leave it out then */
#endif
    return events;
}

/* readiness_probe returns what is ready now, or -1. */
#ifdef __APPLE__
/* Its poll(2) refuses some devices (its manual's BUGS), misses the end of a
 * named FIFO, and takes a half-close for a hang-up. */
static int
readiness_probe(int fd, int events)
{
    static const int bits[] = {POLLIN, POLLOUT, POLLPRI};
    struct timeval no_time = {0};
    rb_fdset_t sets[numberof(bits)];
    int ready = 0;

    if (fcntl(fd, F_GETFD) < 0) return -1;

    for (int i = 0; i < numberof(bits); i++) {
        rb_fd_init(&sets[i]);
        if (events & bits[i]) rb_fd_set(fd, &sets[i]);
    }
    int count = rb_fd_select(fd + 1, &sets[0], &sets[1], &sets[2], &no_time);
    for (int i = 0; i < numberof(bits); i++) {
        if (count > 0 && rb_fd_isset(fd, &sets[i])) ready |= bits[i];
        rb_fd_term(&sets[i]);
    }
    return ready;
}
#else
static int
readiness_probe(int fd, int events)
{
    struct pollfd state = {.fd = fd, .events = (short)events};

    while (poll(&state, 1, 0) < 0) {
        if (errno != EINTR) return -1;
    }
    if (!(state.revents & POLLNVAL)) return readiness_of(state.revents);

    errno = EBADF;
    return -1;
}
#endif

struct readiness {
    struct descriptor *descriptor;
    size_t owner;
    int events;
    rb_hrtime_t deadline;
    VALUE target;
};

/* Returns what is ready, 0 on timeout, or -1. Raises if it is closed meanwhile. */
static inline int
readiness_park(struct scheduler *s, const struct readiness *request)
{
    struct descriptor *descriptor = request->descriptor;
    unsigned int close_count = descriptor->close_count;

    for (rb_hrtime_t probe_delay = 0;; probe_delay = PROBE_INTERVAL) {
        struct watch watch = {.fd = descriptor->fd, .events = request->events};
        struct task_wait wait = wait_new_event(s, "io", request->target, request->deadline);

        wait.events = request->events;
        wait.watches = &watch;
        wait.watch_count = 1;
        if (!descriptor_watch(s, descriptor, &wait, &watch, request->owner)) {
            wait_poll_after(&wait, probe_delay);
        }

        enum wait_state state = wait_park(s, &wait);
        descriptor_check_open(descriptor, close_count);
        if (LIKELY(watch.ready)) return readiness_of(watch.ready);

        /* Probe even after a timeout, since the backend may not have been asked lately. */
        int ready = readiness_probe(descriptor->fd, request->events);
        if (ready || (state == WAIT_TIMED_OUT && wait.deadline == request->deadline)) return ready;
    }
}

/* The same for a caller that has not just seen EAGAIN. */
static int
readiness_wait(struct scheduler *s, const struct readiness *request)
{
    struct descriptor *descriptor = request->descriptor;
    unsigned int close_count = descriptor->close_count;

    /* Probe first if that may save a registration, or for a write, which seldom has to wait.
     * Probing for every read would let one quick connection keep the others from sending. */
    if (request->deadline == 0 || request->events & (POLLOUT | ~descriptor->watched) || scheduler_blocking_p(s)) {
        wait_checkpoint(s, AFTER_A_TURN);
        descriptor_check_open(descriptor, close_count);

        int ready = readiness_probe(descriptor->fd, request->events);
        if (ready || request->deadline == 0) return ready;
    }
    return readiness_park(s, request);
}

static int
readiness_wait_io(struct scheduler *s, VALUE io, int events, VALUE timeout)
{
    struct rb_io *fptr;

    RB_IO_POINTER(io, fptr);
    rb_hrtime_t deadline = deadline_from_interval(NIL_OR_UNDEF_P(timeout) ? fptr->timeout : timeout);
    rb_io_check_closed(fptr);

    struct readiness request = {descriptor_get(s, fptr->fd), io_serial(fptr), events & ALL_EVENTS, deadline, io};
    int ready = readiness_wait(s, &request);

    if (ready < 0) rb_sys_fail(NULL);
    rb_io_check_closed(fptr);
    return ready;
}

static VALUE
readiness_io_wait(VALUE front, VALUE io, VALUE events, VALUE timeout)
{
    struct scheduler *s = current_scheduler();
    VALUE result = override_call(s, HOOK_IO_WAIT, 3, (VALUE[]){io, events, UNDEF_P(timeout) ? Qnil : timeout});

    if (!UNDEF_P(result)) return result;

    int ready = readiness_wait_io(s, io, NUM2INT(events), timeout);
    return ready ? INT2FIX(ready) : Qfalse;
}

static int
readiness_fd_wait(VALUE front, int fd, int events, struct timeval *timeout)
{
    struct scheduler *s = current_scheduler();

    if (override_applies_p(s, HOOK_IO_WAIT)) return rb_fiber_scheduler_hooks_of(Qnil)->fd_wait(front, fd, events, timeout);
    if (!descriptor_find(s, fd) && fcntl(fd, F_GETFD) < 0) return -1;

    struct readiness request = {descriptor_get(s, fd), 0, events & ALL_EVENTS, deadline_from_timeval(timeout), INT2FIX(fd)};
    return readiness_wait(s, &request);
}

static void
Init_scheduler_readiness(void)
{
    scheduler_hooks()->io_wait = readiness_io_wait;
    scheduler_hooks()->fd_wait = readiness_fd_wait;
}
