/* Descriptors: what the backend watches, and who waits for it.
 *
 * A registration outlasts its wait, so that the next wait needs no system
 * call. It is narrowed only when it reports something that nobody waits for.
 * That is safe for a descriptor that Ruby owns, since Ruby tells us before it
 * closes one. Any other is registered anew for each wait.
 */

STATIC_ASSERT(ruby_uses_poll_bits,
              RUBY_IO_READABLE == POLLIN && RUBY_IO_WRITABLE == POLLOUT && RUBY_IO_PRIORITY == POLLPRI);

#define STALE_POLLS 4

/* An interrupted system call nearly always returns sooner than this. */
#define RELEASE_PATIENCE RB_HRTIME_PER_MSEC

static inline struct descriptor *
descriptor_find(const struct scheduler *s, int fd)
{
    return (size_t)fd < rb_darray_size(io_of(s)->descriptors) ? rb_darray_get(io_of(s)->descriptors, fd) : NULL;
}

static struct descriptor *
descriptor_create(struct scheduler *s, int fd)
{
    /* An invalid number must not size the table. */
    if (fd < 0 || ((size_t)fd >= rb_darray_capa(io_of(s)->descriptors) && fcntl(fd, F_GETFD) < 0)) rb_syserr_fail(EBADF, NULL);

    while (rb_darray_size(io_of(s)->descriptors) <= (size_t)fd) rb_darray_append(&io_of(s)->descriptors, NULL);

    struct descriptor *descriptor = ZALLOC(struct descriptor);
    descriptor->fd = fd;
    ccan_list_head_init(&descriptor->watches);
    ccan_list_head_init(&descriptor->readers);
    ccan_list_head_init(&descriptor->writers);
    ccan_list_head_init(&descriptor->jobs);
    rb_darray_set(io_of(s)->descriptors, fd, descriptor);
    return descriptor;
}

static inline struct descriptor *
descriptor_get(struct scheduler *s, int fd)
{
    struct descriptor *descriptor = descriptor_find(s, fd);

    return LIKELY(descriptor) ? descriptor : descriptor_create(s, fd);
}

/* Whether a write may skip the line: we know `fd`, no task waits to write, no error is
 * left to report, and the call server does not want it. If so, it may be made at once. */
static inline bool
descriptor_free_to_write_p(const struct scheduler *s, int fd, size_t size)
{
    const struct descriptor *descriptor = descriptor_find(s, fd);

    if (!descriptor || line_first(&descriptor->writers) || descriptor->unreported_error) return false;
    if (!call_server) return true;
    if (call_server->wants_write_p(s, fd, size)) return false;

    call_server->settle(s);
    return true;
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
    return events & ruby_backend_events;
}

/* If the file behind the number was replaced, its old registration may live on
 * in a duplicate. The new tag exposes that one. */
static int
descriptor_register(struct scheduler *s, struct descriptor *descriptor, int events)
{
    int result = loop_watch(s, descriptor->fd, ++descriptor->tag, descriptor->watched, events);

    descriptor->watched = result < 0 ? 0 : events;
    return result;
}

/* Adds `watch` to `wait`. Returns false if the backend cannot report all of its
 * events, and the caller must probe for them. */
static inline bool
descriptor_watch(struct scheduler *s, struct descriptor *descriptor, struct task_wait *wait, struct watch *watch, size_t owner)
{
    int events = watch->events & ruby_backend_events;
    bool complete = events == watch->events;

    if (events && !descriptor_watched_p(descriptor, owner, events)) {
        descriptor->owner = owner;
        if (descriptor_register(s, descriptor, events | descriptor->watched) < 0) {
            if (errno != EPERM && errno != EBADF) { /* a probe reports EBADF in the caller's way */
                wait_unregister(s, wait);
                rb_sys_fail(ruby_backend_name);
            }
            complete = false;
        }
    }

    VM_ASSERT(watch->fd == descriptor->fd);
    watch_link(watch, wait, &descriptor->watches);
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

    if (UNLIKELY(events & POLLNVAL)) descriptor->owner = 0; /* so the next wait registers it again */

    ccan_list_for_each_safe(&descriptor->watches, watch, next, node) {
        watch->ready = events & (watch->events | POLLHUP | POLLERR);
        if (!watch->ready) continue;

        served |= watch->ready;
        wait_wake(s, watch->wait, WAIT_WOKEN);
    }

    /* Nobody waits for this event. Stop watching for it, or it would be reported for ever. */
    if (!served && descriptor_register(s, descriptor, descriptor_wanted(descriptor)) < 0) {
        descriptor_wake_watches(s, descriptor);
    }
}

static void
descriptors_rewatch(struct scheduler *s)
{
    rb_darray_for(io_of(s)->descriptors, fd) {
        struct descriptor *descriptor = rb_darray_get(io_of(s)->descriptors, fd);
        if (!descriptor) continue;

        int events = descriptor_wanted(descriptor);
        descriptor->watched = 0;
        if (events && descriptor_register(s, descriptor, events) < 0) descriptor_wake_watches(s, descriptor);
    }
}

/* Returns whether the queue must be renewed. One event with an old tag is normal, since
 * registrations change while a batch is on its way. If it comes in poll after poll, the
 * descriptor was closed without our knowing, and its file is still open elsewhere.
 * Only a new queue gets rid of such a registration (epoll(7)). */
static bool
descriptor_count_stale_event(const struct scheduler *s, struct descriptor *descriptor, uint32_t tag)
{
    if (descriptor->stale_poll == loop_poll_serial(s)) return false;

    bool again = descriptor->stale_tag == tag && descriptor->stale_poll + 1 == loop_poll_serial(s);
    descriptor->stale_count = again ? descriptor->stale_count + 1 : 0;
    descriptor->stale_tag = tag;
    descriptor->stale_poll = loop_poll_serial(s);
    return descriptor->stale_count >= STALE_POLLS;
}

static void
descriptors_dispatch(struct scheduler *s, const struct backend_event *events, int count)
{
    bool unremovable = false;

    for (int i = 0; i < count; i++) {
        struct descriptor *descriptor = descriptor_find(s, events[i].fd);

        if (!descriptor) continue;
        if (events[i].tag == descriptor->tag) descriptor_ready(s, descriptor, events[i].events);
        else unremovable |= descriptor_count_stale_event(s, descriptor, events[i].tag);
    }
    if (unremovable) loop_renew_backend(s, false);
}

/* A worker's use of a descriptor. */
struct descriptor_use {
    struct ccan_list_node node;
    struct offload *offload;
    unsigned int close_count;
};

/* The descriptor is about to be closed or replaced. If it is replaced, its waiters try again on
 * the new file. If it is `closing`, they raise, even those that have been woken already. */
static void
descriptor_forget(struct scheduler *s, struct descriptor *descriptor, bool closing)
{
    const struct descriptor_use *use;

    if (call_server) call_server->settle(s);
    descriptor->owner = 0;
    descriptor->unreported_error = 0;

    if (descriptor->watched) descriptor_register(s, descriptor, 0);
    descriptor_wake_watches(s, descriptor);
    ccan_list_for_each(&descriptor->jobs, use, node) offload_cancel(use->offload);
    if (!closing) return;

    descriptor->close_count++;
    line_disband(&descriptor->readers, true);
    line_disband(&descriptor->writers, true);
}

static inline void
descriptor_check_open(const struct descriptor *descriptor, unsigned int close_count)
{
    if (UNLIKELY(descriptor->close_count != close_count)) rb_raise(rb_eIOError, "stream closed in another thread");
}

/* Has a worker make a system call on one or two descriptors, and raises if either
 * is closed meanwhile. Returns false, with errno set, if there is no worker. */
static bool
descriptor_offload(struct offload *offload, struct descriptor *first, struct descriptor *second,
                   rb_blocking_function_t *function, void *argument, ssize_t *result)
{
    struct descriptor *descriptors[] = {first, second};
    struct descriptor_use uses[numberof(descriptors)];
    int count = second ? 2 : 1;

    offload->unblock = RUBY_UBF_IO;
    if ((errno = offload_submit(offload, (void *(*)(void *))function, argument)) != 0) return false;

    for (int i = 0; i < count; i++) {
        uses[i] = (struct descriptor_use){.offload = offload, .close_count = descriptors[i]->close_count};
        ccan_list_add_tail(&descriptors[i]->jobs, &uses[i].node);
    }
    int state = offload_finish(offload);
    for (int i = 0; i < count; i++) ccan_list_del(&uses[i].node);

    *result = offload_result(offload, state);
    for (int i = 0; i < count; i++) descriptor_check_open(descriptors[i], uses[i].close_count);
    return true;
}

/* Interrupts the jobs that use it. Returns whether they have all ended. */
static bool
descriptor_stop_jobs(struct descriptor *descriptor, rb_hrtime_t patience)
{
    struct descriptor_use *use, *next;

    ccan_list_for_each_safe(&descriptor->jobs, use, next, node) {
        rb_pool_interrupt(&use->offload->job);
        if (rb_pool_state(&use->offload->job, patience) != JOB_DONE) continue;

        ccan_list_del_init(&use->node);
        offload_cancel(use->offload); /* wakes its task, since rb_pool_state has taken the job from the inbox */
    }
    return ccan_list_empty(&descriptor->jobs);
}

/* Tells this Ractor's schedulers, and returns whether no job uses `fd` now. Other Ractors
 * cannot have the IO, so they register the number anew for each wait. */
static bool
descriptors_forget(int fd, int flags, rb_hrtime_t patience)
{
    const rb_thread_t *th;
    bool unused = true;

    VM_EACH_THREAD(th) {
        struct scheduler *s = vm_scheduler(th);
        struct descriptor *descriptor = s ? descriptor_find(s, fd) : NULL;

        if (descriptor) descriptor_forget(s, descriptor, flags & RB_BUILTIN_FD_CLOSING);
        if (descriptor && !(flags & RB_BUILTIN_FD_NOTICE)) unused &= descriptor_stop_jobs(descriptor, patience);
    }
    return unused;
}

static VALUE
release_back_off(VALUE delay)
{
    wait_back_off(current_scheduler(), "offload", Qnil, (rb_hrtime_t *)delay);
    return Qnil;
}

static VALUE
release_pause(void *unused)
{
    return (VALUE)poll(NULL, 0, (int)(PROBE_INTERVAL / RB_HRTIME_PER_MSEC));
}

/* The number must not go to another file while a worker may still be about to use it. */
void
rb_builtin_scheduler_fd_release(int fd, int flags)
{
    int error = errno;

    for (rb_hrtime_t delay = 0, patience = RELEASE_PATIENCE; !descriptors_forget(fd, flags, patience);) {
        if (flags & RB_BUILTIN_FD_KEEP_GVL) continue;

        patience = 0;
        if (rb_builtin_scheduler_current_p()) rb_builtin_scheduler_shield(release_back_off, (VALUE)&delay, false);
        else rb_thread_task_without_gvl(release_pause, NULL, NULL, NULL, false);
    }
    errno = error;
}

/* The scheduler is leaving its thread. Lines may still hold a wait that a trap handler
 * has interrupted, or in a forked child those of the dropped tasks. */
static void
descriptors_reset(struct scheduler *s, struct task *unused)
{
    rb_darray_for(io_of(s)->descriptors, fd) {
        struct descriptor *descriptor = rb_darray_get(io_of(s)->descriptors, fd);
        if (!descriptor) continue;

        VM_ASSERT(ccan_list_empty(&descriptor->watches));
        descriptor->watched = 0;
        line_disband(&descriptor->readers, false);
        line_disband(&descriptor->writers, false);
        for (struct descriptor_use *use; (use = ccan_list_top(&descriptor->jobs, struct descriptor_use, node)) != NULL;) ccan_list_del_init(&use->node);
    }
}

static void
descriptors_free(struct scheduler *s, struct task *unused)
{
    rb_darray_for(io_of(s)->descriptors, fd) xfree(rb_darray_get(io_of(s)->descriptors, fd));
    rb_darray_free(io_of(s)->descriptors);
}

static size_t
descriptors_memsize(const struct scheduler *s)
{
    size_t size = rb_darray_capa(io_of(s)->descriptors) * sizeof(void *);

    rb_darray_for(io_of(s)->descriptors, fd) size += rb_darray_get(io_of(s)->descriptors, fd) ? sizeof(struct descriptor) : 0;
    return size;
}

static void
descriptors_initialize(struct scheduler *s)
{
    static const struct dispatcher dispatcher = {descriptors_dispatch, descriptors_rewatch};

    loop_set_dispatcher(s, &dispatcher);
    scheduler_observe(s, MOMENT_REMOVED, descriptors_reset);
    scheduler_observe(s, MOMENT_FREED, descriptors_free);
}

static void
Init_scheduler_descriptors(void)
{
    static const struct module module = {
        .scheduler_size = sizeof(struct io_layer),
        .task_size = sizeof(struct io_task),
        .initialize = descriptors_initialize,
        .memsize = descriptors_memsize,
    };

    io_attachment = module_attach(&module);
}
