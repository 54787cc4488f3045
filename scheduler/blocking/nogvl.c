/* RB_NOGVL_OFFLOAD_SAFE and the blocking_operation_wait hook. */

struct nogvl_task {
    struct nogvl_call *offered; /* to an override of the hook, which may pass it back */
};

static struct attachment nogvl_attachment;

static inline struct nogvl_task *
nogvl_of_task(const struct task *task)
{
    return task_state(task, &nogvl_attachment);
}

static struct nogvl_points nogvl_extras;

static inline struct nogvl_points *
nogvl_points(void)
{
    return &nogvl_extras;
}

struct nogvl_job {
    struct offload offload;
    const struct nogvl_call *call;
    sigset_t signal_mask;
};

static void *
nogvl_run_escapably(struct nogvl_job *job)
{
    jmp_buf escape;

    job->offload.escape = &escape;
    if (setjmp(escape)) return NULL;
    return job->call->function(job->call->data); /* NOLINT(clang-analyzer-core.StackAddressEscape): only the call uses it */
}

/* On the worker. It takes on the caller's signal mask, which the function's children inherit. */
static void *
nogvl_run(void *argument)
{
    struct nogvl_job *job = argument;
    sigset_t own_mask;

    if (job->offload.lent) nogvl_extras.exchange(job->offload.lent);
    pthread_sigmask(SIG_SETMASK, &job->signal_mask, &own_mask);
    errno = 0;

    void *result = nogvl_run_escapably(job);
    int error = errno;

    pthread_sigmask(SIG_SETMASK, &own_mask, NULL);
    if (job->offload.lent) nogvl_extras.exchange(job->offload.lent);
    errno = error;
    return result;
}

/* Leaves the call unmade if there is no worker. */
static void
nogvl_offload(struct scheduler *s, struct nogvl_call *call)
{
    struct nogvl_job job;
    struct offload *offload = &job.offload;

    *offload = (struct offload){.scheduler = s, .activity = "offload", .target = Qnil, .unblock = call->unblock, .unblock_data = call->unblock_data, .foreign = true};
    job.call = call;
    pthread_sigmask(SIG_BLOCK, NULL, &job.signal_mask);
    offload->lent = nogvl_extras.lend ? nogvl_extras.lend() : NULL;
    if (offload->lent) offload->exchange = nogvl_extras.exchange;

    call->made = offload_submit(offload, nogvl_run, &job) == 0;
    int state = call->made ? offload_finish(offload) : 0;

    if (offload->lent) nogvl_extras.reclaim(offload->lent);
    if (!call->made) return;
    if (state && (offload->abandoned || offload->job.lost || !(call->flags & RB_NOGVL_INTR_FAIL))) rb_jump_tag(state);
    if (offload->job.lost) rb_raise(rb_eThreadError, "can't return to a C function after fork: its worker thread is in the parent process");

    /* With RB_NOGVL_INTR_FAIL the caller checks for interrupts itself. */
    if (state) offload_postpone(offload, state, false);
    call->callback = offload->callback;
    call->outcome.result = offload->job.result;
    call->outcome.saved_errno = offload->job.error;
}

/* Whether a callback might yield from this fiber, as an Enumerator's does. It may never be resumed,
 * so no worker may use its stack. Ruby's own methods make no such callbacks, and a call that is
 * marked as safe to offload is trusted unless it has a block to call. Inside a worker's callback a
 * call must go to that worker all the same, which may hold the library's lock. */
static inline bool
nogvl_may_be_left_p(const struct scheduler *s, int flags)
{
    const rb_execution_context_t *ec = GET_EC();

    if (LIKELY(ec == task_base(current_task(s))) || offload_serving_p(current_task(s))) return false;
    return vm_in_extension_p(ec, scheduler_object(s)) && (!(flags & RB_NOGVL_OFFLOAD_SAFE) || rb_block_given_p());
}

/* Leaves the check for interrupts after the call to the caller. */
static void
nogvl_in_place(struct scheduler *s, struct nogvl_call *call)
{
    struct rb_builtin_call here = {.scheduler = s, .function = call->function, .data = call->data};

    call->outcome.result = in_place_call(&here, call->unblock, call->unblock_data, call->flags);
    call->outcome.saved_errno = errno;
    call->callback = here.callback;
    call->made = call->unchecked = true;
}

struct nogvl_offer {
    struct task *task;
    struct nogvl_call *call, *outer;
};

static VALUE
nogvl_offer(VALUE argument)
{
    const struct nogvl_offer *offer = (struct nogvl_offer *)argument;
    struct nogvl_call *call = offer->call;

    /* RB_NOGVL_BRIEF makes the work run in place if the override calls it, rather than come back here. */
    return rb_fiber_scheduler_blocking_operation_wait(scheduler_front(task_scheduler(offer->task)), call->function, call->data, call->unblock, call->unblock_data,
                                                      call->flags | RB_NOGVL_BRIEF, &call->outcome);
}

static VALUE
nogvl_withdraw_offer(VALUE argument)
{
    const struct nogvl_offer *offer = (struct nogvl_offer *)argument;

    nogvl_of_task(offer->task)->offered = offer->outer;
    vm_unpin(GET_EC());
    return Qnil;
}

/* Makes the call in a worker, or through an override of the hook. */
static void
nogvl_perform(struct scheduler *s, struct nogvl_call *call)
{
    struct nogvl_offer offer = {current_task(s), call, nogvl_of_task(current_task(s))->offered};
    VALUE scheduler = scheduler_object(s);

    if (!override_applies_p(s, HOOK_BLOCKING_OPERATION_WAIT)) {
        nogvl_offload(s, call);
        return;
    }

    nogvl_of_task(current_task(s))->offered = call;
    vm_pin(GET_EC());
    rb_ensure(nogvl_offer, (VALUE)&offer, nogvl_withdraw_offer, (VALUE)&offer);
    call->made = true;
    RB_GC_GUARD(scheduler);
}

/* Returns Qundef if rb_nogvl is to make the call itself. */
static VALUE
nogvl_dispatch(VALUE front, void *(*function)(void *), void *data, rb_unblock_function_t *unblock, void *unblock_data, int flags,
               struct rb_fiber_scheduler_blocking_operation_state *outcome)
{
    struct scheduler *s = current_scheduler();
    struct nogvl_call call = {function, data, unblock, unblock_data, flags};

    if (flags & RB_NOGVL_BRIEF || scheduler_blocking_p(s)) return Qundef;

    if (nogvl_may_be_left_p(s, flags)) nogvl_in_place(s, &call);
    else if (flags & RB_NOGVL_OFFLOAD_SAFE) nogvl_perform(s, &call);
    else if (nogvl_extras.unmarked) nogvl_extras.unmarked(s, &call);
    if (!call.made && timeouts_deadline(current_task(s)) != NO_DEADLINE) nogvl_in_place(s, &call);
    if (!call.made) return Qundef;

    if (call.unchecked && !(flags & RB_NOGVL_INTR_FAIL)) vm_check_interrupts_blocking(GET_EC());
    *outcome = call.outcome;
    return Qnil;
}

/* Work that is written in Ruby runs on a Ruby thread, since a worker cannot run Ruby code. */
static VALUE
ruby_work_run(void *work)
{
    rb_funcall(rb_thread_current(), rb_intern("report_on_exception="), 1, Qfalse);
    return rb_funcall((VALUE)work, idCall, 0);
}

static VALUE
ruby_work_value(VALUE thread)
{
    return rb_funcall(thread, rb_intern("value"), 0);
}

static VALUE
ruby_work_join(VALUE thread)
{
    return rb_rescue2(ruby_work_value, thread, NULL, Qnil, rb_eException, (VALUE)0);
}

/* The work may use its caller's stack, so it must be over before that unwinds. */
static VALUE
ruby_work_stop(VALUE thread)
{
    if (!RTEST(rb_funcall(thread, rb_intern("alive?"), 0))) return Qnil;

    rb_thread_kill(thread);
    return rb_builtin_scheduler_shield(ruby_work_join, thread, false);
}

/* The hook itself. */
static VALUE
nogvl_from_hook(struct scheduler *s, VALUE work)
{
    struct nogvl_call *call = nogvl_of_task(current_task(s))->offered;

    /* The VM's own work, passed on by an override. */
    if (call && !call->made && vm_c_proc_p(work)) {
        nogvl_offload(s, call);
        return call->made ? Qnil : rb_funcall(work, idCall, 0);
    }

    if (!rb_respond_to(work, idCall)) rb_raise(rb_eTypeError, "wrong argument type %"PRIsVALUE" (expected a callable)", rb_obj_class(work));

    VALUE thread = rb_thread_create(ruby_work_run, (void *)work);
    return rb_ensure(ruby_work_value, thread, ruby_work_stop, thread);
}

/* The parent's main task may have been in the middle of an offer. */
static void
nogvl_forked(struct scheduler *s, struct task *survivor)
{
    if (survivor != main_task(s)) nogvl_of_task(main_task(s))->offered = NULL;
}

static void
nogvl_initialize(struct scheduler *s)
{
    scheduler_observe(s, MOMENT_FORKED, nogvl_forked);
}

static void
Init_scheduler_nogvl(void)
{
    static const struct module module = {.task_size = sizeof(struct nogvl_task), .initialize = nogvl_initialize};

    nogvl_attachment = module_attach(&module);
    scheduler_hooks()->nogvl = nogvl_dispatch;
}
