/* The scheduler's object, and its way on and off a thread. */

size_t ruby_builtin_scheduler_count;

static struct rb_fiber_scheduler_hooks hooks_table;

static inline struct scheduler *
current_scheduler(void)
{
    return vm_scheduler(GET_THREAD());
}

static inline VALUE
scheduler_object(const struct scheduler *s)
{
    return s->self;
}

/* What Fiber.scheduler returns: its object, or a proxy for that. */
static inline VALUE
scheduler_front(const struct scheduler *s)
{
    return s->front;
}

/* NULL if it has never been installed. */
static inline rb_thread_t *
scheduler_thread(const struct scheduler *s)
{
    return s->thread;
}

static inline bool
scheduler_installed_p(const struct scheduler *s)
{
    return s->installed;
}

static inline bool
scheduler_sleeping_p(const struct scheduler *s)
{
    return s->sleeping;
}

static inline bool
scheduler_aborting_p(const struct scheduler *s)
{
    return s->aborting;
}

/* While it is `aborting`, every wait kills its task. */
static void
scheduler_abort(struct scheduler *s, bool aborting)
{
    s->aborting = aborting;
}

static inline struct scheduler_counts
scheduler_counts(const struct scheduler *s)
{
    return (struct scheduler_counts){
        .ready = s->ready_count,
        .timers = timer_count(s),
        .watches = s->watch_count,
        .jobs = s->job_count,
        .switches = s->switch_count,
        .polls = s->poll_serial,
        .offloads = s->offload_count,
    };
}

/* What the VM calls in place of the hook methods. Each layer fills in its own as Ruby starts. */
static struct rb_fiber_scheduler_hooks *
scheduler_hooks(void)
{
    return &hooks_table;
}

static void
task_mark(struct task *task)
{
    vm_locals_mark(&task->locals);
    rb_gc_mark(task->value);
    rb_gc_mark(task->announced);
    rb_gc_mark(task->early_wake);
    timeouts_mark(task);
    for (const struct task_wait *wait = task->wait; wait; wait = wait->outer) {
        if (wait->ec != task->base) rb_gc_mark_movable(vm_fiber_object(wait->ec));
    }
    observers_tell(task->scheduler, MOMENT_MARKING, task);
}

static void
task_mark_from_fiber(const rb_execution_context_t *ec)
{
    rb_gc_mark(vm_task(ec)->scheduler->self);
    task_mark(vm_task(ec));
}

static void
scheduler_mark(void *pointer)
{
    const struct scheduler *s = pointer;
    const struct task *task;

    rb_gc_mark(s->self);
    rb_gc_mark(s->front);
    rb_gc_mark(s->hooks.klass);
    task_mark(s->main);
    if (!s->thread) return;

    rb_gc_mark(vm_thread_object(s->thread));
    rb_gc_mark_movable(task_fiber(s->main));
    if (s->finished) rb_gc_mark_movable(task_fiber(s->finished));

    /* The VM's wait queues point into parked stacks without marking them. */
    EACH_TASK(s, task) rb_gc_mark_movable(task_fiber(task));
}

/* The thread marks only its front, and a proxy may drop its reference to the scheduler. */
void
rb_builtin_scheduler_mark(const rb_thread_t *th)
{
    rb_gc_mark(vm_scheduler(th)->self);
}

static void
scheduler_close_backend(struct scheduler *s, bool forked)
{
    rb_pool_inbox_notify(s->inbox, NULL, NULL);
    rb_backend_close(s->backend, forked);
    s->backend = NULL;
    s->installed = false;
    RUBY_ATOMIC_SIZE_DEC(ruby_builtin_scheduler_count);
}

static void
scheduler_free(void *pointer)
{
    struct scheduler *s = pointer;

    observers_tell(s, MOMENT_FREED, s->main);

    /* It was installed too late to be closed: by a hook on a thread that has ended
     * since, or by a finalizer at exit. Another thread may be freed already. */
    if (s->installed && current_scheduler() == s) {
        vm_set_scheduler(s->thread, NULL);
        vm_set_front(s->thread, Qnil, NULL);
    }
    if (s->installed) scheduler_close_backend(s, false);

    timeouts_free(s);
    rb_darray_free(s->timers);
    rb_darray_free(s->timer_records);
    rb_pool_inbox_free(s->inbox);
    xfree(s);
}

static size_t
scheduler_memsize(const void *pointer)
{
    const struct scheduler *s = pointer;
    size_t size = scheduler_size + task_size + rb_darray_capa(s->timers) * sizeof(struct timer) + rb_darray_capa(s->timer_records) * sizeof(struct timer_record);

    for (int i = 0; i < module_count; i++) size += modules[i]->memsize ? modules[i]->memsize(s) : 0;
    return size;
}

static const rb_data_type_t scheduler_type = {
    "builtin_scheduler",
    {scheduler_mark, scheduler_free, scheduler_memsize,},
    0, 0, RUBY_TYPED_FREE_IMMEDIATELY
};

/* One allocation holds the scheduler and its main task. */
static VALUE
scheduler_new(VALUE klass, const struct scheduler_policy *policy)
{
    size_t size = scheduler_size, main_offset = module_reserve(&size, task_size);
    VALUE self = rb_data_typed_object_zalloc(klass, size, &scheduler_type);
    struct scheduler *s = RTYPEDDATA_DATA(self);

    s->self = s->front = self;
    s->policy = policy;
    s->current = s->main = (struct task *)((char *)s + main_offset);
    s->unused_timer = NO_TIMER;
    s->next_trim = NO_DEADLINE;
    ccan_list_head_init(&s->ready);
    ccan_list_head_init(&s->live);
    ccan_list_head_init(&s->unused_timeouts);
    task_initialize(s->main, s, NULL);
    MODULES_CALL(initialize, s);
    if (!(s->inbox = rb_pool_inbox_new())) rb_memerror();
    return self;
}

/* NULL if it is any other object. */
static struct scheduler *
scheduler_of(VALUE object)
{
    return rb_typeddata_is_instance_of(object, &scheduler_type) ? RTYPEDDATA_DATA(object) : NULL;
}

/* Makes it the thread's Fiber.scheduler again. The VM clears that after #close, even if tasks are left. */
static void
scheduler_reinstate(struct scheduler *s)
{
    VM_ASSERT(s->installed);
    vm_set_front(s->thread, s->front, &hooks_table);
}

/* Returns false, with errno set, if there is no event queue to be had. */
static bool
scheduler_install(struct scheduler *s, rb_thread_t *th, VALUE front)
{
    VM_ASSERT(!s->installed && !vm_scheduler(th));
    s->backend = rb_backend_open();
    if (!s->backend && rb_gc_for_fd(errno)) s->backend = rb_backend_open();
    if (!s->backend) return false;

    rb_pool_inbox_notify(s->inbox, loop_wake_backend, s->backend);
    s->main->base = vm_root(th);
    if (!s->main->wait) s->main->ec = s->main->base;
    vm_set_task(s->main->base, s->main);
    for (const struct task_wait *wait = s->main->wait; wait; wait = wait->outer) vm_set_task(wait->ec, s->main);

    s->installed = true;
    s->thread = th;
    s->front = front;
    vm_set_scheduler(th, s);
    scheduler_reinstate(s);
    RUBY_ATOMIC_SIZE_INC(ruby_builtin_scheduler_count);
    observers_tell(s, MOMENT_INSTALLED, s->main);
    return true;
}

/* After this, nothing in the VM leads to `s`. */
static void
scheduler_leave_thread(struct scheduler *s, bool forked)
{
    VM_ASSERT(!s->live_count && s->current == s->main);

    /* A trap handler may be doing this in the middle of a wait. */
    for (struct task_wait *wait = s->main->wait; wait; wait = wait->outer) {
        wait_unregister(s, wait);
        vm_set_task(wait->ec, NULL);
        if (wait->kind != WAIT_SLEEP) wait->state = WAIT_WOKEN;
    }
    observers_tell(s, MOMENT_REMOVED, s->main);
    task_dequeue(s, s->main);
    vm_set_task(s->main->base, NULL);
    timeouts_release(s->main);

    scheduler_close_backend(s, forked);
    s->aborting = s->main_interrupted = false;
    vm_set_scheduler(s->thread, NULL);
    vm_set_front(s->thread, Qnil, NULL);
}

/* Only the main task may be left. */
static void
scheduler_uninstall(struct scheduler *s)
{
    scheduler_leave_thread(s, false);
}

bool
rb_builtin_scheduler_reserved_fd_p(int fd)
{
    return rb_backend_owns_p(fd);
}

static void
Init_scheduler_core(void)
{
    eFiberError = rb_path2class("FiberError");
    hooks_table = *rb_fiber_scheduler_hooks_of(Qnil);
    rb_fiber_task_initialize(task_mark_from_fiber);
    rb_backend_initialize();
    override_initialize();
    interrupt_initialize();
    sync_initialize(&hooks_table);
    offload_initialize();
}
