/* IO.select and rb_thread_fd_select. select(2), with no timeout, gives the
 * answer; the backend only says when it is worth asking again. */

#define SET_COUNT 3

static const int select_events[SET_COUNT] = {POLLIN, POLLOUT, POLLPRI};

struct selected {
    struct descriptor *descriptor;
    unsigned int close_count;
    bool muted; /* it has hung up, which select(2) reports only for reading */
};

struct selection {
    int max;
    rb_fdset_t *sets[SET_COUNT];
    const VALUE *ios;
    int count;
    struct watch *watches;
    struct selected *selected;
};

static int
selection_events(const struct selection *selection, int fd)
{
    int events = 0;

    for (int i = 0; i < SET_COUNT; i++) {
        if (selection->sets[i] && rb_fd_isset(fd, selection->sets[i])) events |= select_events[i];
    }
    return events;
}

/* The next descriptor from `fd` on that is in any set, or `max`. */
static int
selection_next(const struct selection *selection, int fd)
{
    while (fd < selection->max) {
        bool occupied = false;

        /* A server's few descriptors in a set are far apart: skip empty words. */
        for (int i = 0; i < SET_COUNT && !occupied; i++) {
            const rb_fdset_t *set = selection->sets[i];

            occupied = set && fd < rb_fd_max(set) && ((const fd_mask *)rb_fd_ptr(set))[fd / NFDBITS];
        }
        if (occupied && selection_events(selection, fd)) return fd;
        fd = occupied ? fd + 1 : fd + NFDBITS - fd % NFDBITS;
    }
    return selection->max;
}

/* Leaves what is ready in the sets, and returns select(2)'s result. */
static int
selection_probe(struct selection *selection)
{
    int result;

    do {
        struct timeval no_time = {0};

        for (int n = 0; n < selection->count; n++) {
            const struct watch *watch = &selection->watches[n];

            for (int i = 0; i < SET_COUNT; i++) {
                if (watch->events & select_events[i]) rb_fd_set(watch->fd, selection->sets[i]);
            }
        }
        result = rb_fd_select(selection->max, selection->sets[0], selection->sets[1], selection->sets[2], &no_time);
    } while (result < 0 && errno == EINTR);
    return result;
}

/* Descriptors that come from IO objects can keep their registrations. */
static void
selection_identify(struct scheduler *s, const struct selection *selection)
{
    for (int n = 0; n < selection->count; n++) selection->selected[n].descriptor->selected_by = 0;

    for (int i = 0; selection->ios && i < SET_COUNT; i++) {
        VALUE list = selection->ios[i];

        for (long n = 0; !NIL_P(list) && n < RARRAY_LEN(list); n++) {
            VALUE io = RARRAY_AREF(list, n);
            struct rb_io *fptr = RB_TYPE_P(io, T_FILE) ? RFILE(io)->fptr : NULL;
            struct descriptor *descriptor = fptr ? descriptor_find(s, fptr->fd) : NULL;

            if (descriptor) descriptor->selected_by = io_serial(fptr);
        }
    }
}

static void
selection_check_open(const struct selection *selection)
{
    for (int n = 0; n < selection->count; n++) {
        descriptor_check_open(selection->selected[n].descriptor, selection->selected[n].close_count);
    }
}

/* Returns false once `deadline` has passed. */
static bool
selection_park(struct scheduler *s, struct selection *selection, rb_hrtime_t deadline)
{
    struct task_wait wait = wait_new_event(s, "select", Qnil, deadline);

    wait.watches = selection->watches;
    wait.watch_count = selection->count;
    selection_identify(s, selection);
    for (int n = 0; n < selection->count; n++) {
        struct watch *watch = &selection->watches[n];
        struct descriptor *descriptor = selection->selected[n].descriptor;

        if (watch->ready & (POLLHUP | POLLERR)) selection->selected[n].muted = true;
        if (selection->selected[n].muted || !descriptor_watch(s, descriptor, &wait, watch, descriptor->selected_by)) {
            wait_poll_after(&wait, PROBE_INTERVAL);
        }
    }

    bool timed_out = wait_park(s, &wait) == WAIT_TIMED_OUT && wait.deadline == deadline;
    selection_check_open(selection);
    return !timed_out;
}

static int
select_descriptors(int max, rb_fdset_t *read, rb_fdset_t *write, rb_fdset_t *except, const struct timeval *timeout, const VALUE *ios)
{
    struct scheduler *s = current_scheduler();
    struct selection selection = {.max = max, .sets = {read, write, except}, .ios = ios};
    rb_hrtime_t deadline = deadline_from_timeval(timeout);
    VALUE watches_buffer, selected_buffer;

    for (int fd = selection_next(&selection, 0); fd < max; fd = selection_next(&selection, fd + 1)) {
        if (!descriptor_find(s, fd) && fcntl(fd, F_GETFD) < 0) return -1;
        selection.count++;
    }
    if (!selection.count) {
        if (deadline || !scheduler_blocking_p(s)) wait_for(s, WAIT_SLEEP, Qnil, deadline);
        return 0;
    }

    selection.watches = ALLOCV_N(struct watch, watches_buffer, selection.count);
    selection.selected = ALLOCV_N(struct selected, selected_buffer, selection.count);
    for (int n = 0, fd = -1; n < selection.count; n++) {
        fd = selection_next(&selection, fd + 1);
        struct descriptor *descriptor = descriptor_get(s, fd);

        selection.watches[n] = (struct watch){.fd = fd, .events = selection_events(&selection, fd)};
        selection.selected[n] = (struct selected){.descriptor = descriptor, .close_count = descriptor->close_count};
    }

    if (wait_checkpoint(s, AFTER_A_TURN)) selection_check_open(&selection);

    int result;
    for (bool time_left = deadline != 0; (result = selection_probe(&selection)) == 0 && time_left;) {
        time_left = selection_park(s, &selection, deadline);
    }

    int error = errno;
    ALLOCV_END(selected_buffer);
    ALLOCV_END(watches_buffer);
    errno = error;
    return result;
}

static VALUE
select_fd_select(VALUE front, int max, rb_fdset_t *read, rb_fdset_t *write, rb_fdset_t *except, const struct timeval *timeout, const VALUE *ios)
{
    int result = select_descriptors(max, read, write, except, timeout, ios);

    return rb_fiber_scheduler_io_result(result, errno);
}

/* IO.select itself checks the arguments and looks at buffers, and then comes to select_fd_select. */
static VALUE
select_io_select(VALUE front, int argc, VALUE *argv)
{
    VALUE result = override_call(current_scheduler(), HOOK_IO_SELECT, argc, argv);

    return UNDEF_P(result) ? rb_io_select_unhooked(argc, argv) : result;
}

static void
Init_scheduler_select(void)
{
    scheduler_hooks()->io_select = select_io_select;
    scheduler_hooks()->fd_select = select_fd_select;
}
