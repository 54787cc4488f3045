/* Descriptors: what the backend watches, and who waits for it.
 *
 * A registration outlasts its wait, so that the next wait needs no system
 * call. It is narrowed only when it reports something that nobody waits for.
 * That is safe for a descriptor that Ruby owns, since Ruby tells us before it
 * closes one. Any other is registered anew for each wait.
 */

STATIC_ASSERT(ruby_uses_poll_bits,
              RUBY_IO_READABLE == POLLIN && RUBY_IO_WRITABLE == POLLOUT && RUBY_IO_PRIORITY == POLLPRI);

#define ALL_EVENTS (POLLIN | POLLOUT | POLLPRI)

/* How often to ask about a file that the backend cannot watch. */
#define PROBE_INTERVAL (10 * RB_HRTIME_PER_MSEC)

static inline struct descriptor *
descriptor_find(const struct scheduler *s, int fd)
{
    return (size_t)fd < rb_darray_size(s->descriptors) ? rb_darray_get(s->descriptors, fd) : NULL;
}

static struct descriptor *
descriptor_create(struct scheduler *s, int fd)
{
    /* An invalid number must not size the table. */
    if (fd < 0 || ((size_t)fd >= rb_darray_capa(s->descriptors) && fcntl(fd, F_GETFD) < 0)) rb_syserr_fail(EBADF, NULL);

    while (rb_darray_size(s->descriptors) <= (size_t)fd) rb_darray_append(&s->descriptors, NULL);

    struct descriptor *descriptor = ZALLOC(struct descriptor);
    descriptor->fd = fd;
    ccan_list_head_init(&descriptor->watches);
    ccan_list_head_init(&descriptor->readers);
    ccan_list_head_init(&descriptor->writers);
    ccan_list_head_init(&descriptor->jobs);
    rb_darray_set(s->descriptors, fd, descriptor);
    return descriptor;
}

static inline struct descriptor *
descriptor_get(struct scheduler *s, int fd)
{
    struct descriptor *descriptor = descriptor_find(s, fd);

    return LIKELY(descriptor) ? descriptor : descriptor_create(s, fd);
}

/* Identifies the open file of an IO that Ruby owns; 0 for any other. */
static inline size_t
io_serial(struct rb_io *io)
{
    static size_t last_serial;

    if (io->mode & FMODE_EXTERNAL) return 0;

    while (UNLIKELY(!io->scheduling.serial)) {
        size_t last = last_serial;

        if (RUBY_ATOMIC_SIZE_CAS(last_serial, last, last + 1) == last) io->scheduling.serial = last + 1;
    }
    return io->scheduling.serial;
}

static inline bool
descriptor_watched_p(const struct descriptor *descriptor, size_t owner, int events)
{
    return owner && descriptor->owner == owner && !(events & ~descriptor->watched);
}

static int
descriptor_wanted(const struct descriptor *descriptor)
{
    const struct watch *watch;
    int events = 0;

    ccan_list_for_each(&descriptor->watches, watch, node) events |= watch->events;
    return events & BACKEND_EVENTS;
}

/* If the file behind the number was replaced, its old registration may live on
 * in a duplicate. The new tag exposes that one. */
static int
descriptor_register(struct scheduler *s, struct descriptor *descriptor, int events)
{
    int result = backend_watch(&s->backend, descriptor->fd, ++descriptor->tag, descriptor->watched, events);

    descriptor->watched = result < 0 ? 0 : events;
    return result;
}

/* Adds `watch` to `wait`. Returns false if the backend cannot report all of its
 * events, and the caller must probe for them. */
static inline bool
descriptor_watch(struct scheduler *s, struct task_wait *wait, struct watch *watch, size_t owner)
{
    struct descriptor *descriptor = watch->descriptor;
    int events = watch->events & BACKEND_EVENTS;
    bool complete = events == watch->events;

    if (events && !descriptor_watched_p(descriptor, owner, events)) {
        descriptor->owner = owner;
        if (descriptor_register(s, descriptor, events | descriptor->watched) < 0) {
            if (errno != EPERM && errno != EBADF) { /* a probe reports EBADF in the caller's way */
                wait_unregister(s, wait);
                rb_sys_fail(BACKEND_NAME);
            }
            complete = false;
        }
    }

    watch->wait = wait;
    watch->ready = 0;
    watch->linked = true;
    ccan_list_add_tail(&descriptor->watches, &watch->node);
    s->watch_count++;
    return complete;
}

static void
descriptor_wake_watches(struct scheduler *s, struct descriptor *descriptor)
{
    for (struct watch *watch; (watch = ccan_list_top(&descriptor->watches, struct watch, node)) != NULL;) {
        wait_wake(s, watch->wait, WAIT_WOKEN);
    }
}

static inline void
descriptor_ready(struct scheduler *s, struct descriptor *descriptor, int events)
{
    struct watch *watch, *next;
    int served = 0;

    ccan_list_for_each_safe(&descriptor->watches, watch, next, node) {
        watch->ready = events & (watch->events | POLLHUP | POLLERR);
        if (!watch->ready) continue;

        served |= watch->ready;
        wait_wake(s, watch->wait, WAIT_WOKEN);
    }

    /* Level-triggered, it would be reported for ever. */
    if (!served && descriptor_register(s, descriptor, descriptor_wanted(descriptor)) < 0) {
        descriptor_wake_watches(s, descriptor);
    }
}

/* A file that was closed behind our back, and is open elsewhere, can no longer
 * be named in order to unregister it. Only a new queue silences it. */
static void
descriptors_rebuild(struct scheduler *s)
{
    struct backend *fresh = malloc(sizeof(*fresh));

    if (fresh && backend_open(fresh) == 0) {
        pool_replace_backend(s, fresh);
        children_wake(s, 0); /* their waiters go on in another way */
        rb_darray_for(s->descriptors, fd) {
            struct descriptor *descriptor = rb_darray_get(s->descriptors, fd);
            if (!descriptor) continue;

            int events = descriptor_wanted(descriptor);
            descriptor->watched = 0;
            if (events && descriptor_register(s, descriptor, events) < 0) descriptor_wake_watches(s, descriptor);
        }
    }
    free(fresh);
}

/* Follows all the events' pointers one step at a time, so that the misses overlap. */
static void
descriptors_prefetch(struct scheduler *s, int count)
{
    const struct watch *watches[BACKEND_BATCH];
    int found = 0;

    for (int i = 0; i < count; i++) {
        struct descriptor *descriptor = descriptor_find(s, backend_event(&s->backend, i).fd);
        const struct watch *watch = descriptor ? ccan_list_top(&descriptor->watches, struct watch, node) : NULL;

        if (watch) prefetch(watches[found++] = watch, sizeof(*watch));
    }
    for (int i = 0; i < found; i++) prefetch(watches[i]->wait, sizeof(struct task_wait));
    for (int i = 0; i < found; i++) PREFETCH_MEMBERS(watches[i]->wait->task, ready_node, queued);
}

static void
descriptors_dispatch(struct scheduler *s, int count)
{
    bool stale = false;

    if (scheduler_crowded_p(s)) descriptors_prefetch(s, count);
    for (int i = 0; i < count; i++) {
        struct backend_event event = backend_event(&s->backend, i);
        struct descriptor *descriptor = descriptor_find(s, event.fd);

        if (event.fd < 0 && event.tag) children_wake(s, (rb_pid_t)event.tag);
        if (!descriptor) continue;
        if (event.tag == descriptor->tag) {
            descriptor_ready(s, descriptor, event.events);
        }
        else {
            stale = true;
        }
    }

    /* A few are normal: registrations change while a batch is on its way. */
    s->stale_polls = stale ? s->stale_polls + 1 : 0;
    if (s->stale_polls == 8) {
        s->stale_polls = 0;
        descriptors_rebuild(s);
    }
}

static void
descriptor_disband_line(struct scheduler *s, struct ccan_list_head *line)
{
    for (struct place *place; (place = ccan_list_top(line, struct place, node)) != NULL;) {
        ccan_list_del_init(&place->node);
        place_wake(s, place);
    }
}

/* Its waiters, even those already woken, see the new close_count and raise. */
static void
descriptor_close(struct scheduler *s, struct descriptor *descriptor)
{
    descriptor->close_count++;
    descriptor->owner = 0;
    descriptor->reads_to_skip = descriptor->skip_length = 0;

    if (descriptor->watched) descriptor_register(s, descriptor, 0);
    descriptor_stop_jobs(descriptor);
    descriptor_wake_watches(s, descriptor);
    descriptor_disband_line(s, &descriptor->readers);
    descriptor_disband_line(s, &descriptor->writers);
}

static inline void
descriptor_check_open(const struct descriptor *descriptor, unsigned int close_count)
{
    if (UNLIKELY(descriptor->close_count != close_count)) rb_raise(rb_eIOError, "stream closed in another thread");
}

/* Other Ractors cannot have this IO. If they wait on the number, it is foreign to them. */
void
rb_builtin_scheduler_fd_closing(int fd)
{
    const rb_thread_t *th;
    int error = errno;

    ccan_list_for_each(&GET_RACTOR()->threads.set, th, lt_node) {
        struct scheduler *s = scheduler_of_thread(th);
        struct descriptor *descriptor = s ? descriptor_find(s, fd) : NULL;

        if (descriptor) descriptor_close(s, descriptor);
    }
    errno = error;
}

/*
 *  call-seq:
 *    io_close(io) -> true
 *
 *  Closes +io+. Every fiber that waits on it gets an IOError.
 */
static VALUE
scheduler_io_close(VALUE self, VALUE io)
{
    io = rb_io_get_io(io);
    own_scheduler(self)->current->closing_io = io;
    rb_io_close(io);
    return Qtrue;
}

static VALUE
io_close_call_hook(VALUE io)
{
    return rb_fiber_scheduler_io_close(current_scheduler()->self, io);
}

static VALUE
io_close_leave_hook(VALUE task)
{
    ((struct task *)task)->closing_io = Qfalse;
    return Qnil;
}

/* Shows IO#close to an override of the hook, which will come back here. */
void
rb_builtin_scheduler_io_close(VALUE io)
{
    struct scheduler *s = current_scheduler();
    struct task *task = s->current;

    if (task->closing_io == io) {
        task->closing_io = Qfalse;
    }
    else if (hook_overridden_p(s, HOOK_IO_CLOSE)) {
        task->closing_io = io;
        rb_ensure(io_close_call_hook, io, io_close_leave_hook, (VALUE)task);
    }
}
