/* RB_NOGVL_OFFLOAD_SAFE and the blocking_operation_wait hook. */

struct nogvl_call {
    void *(*function)(void *);
    void *data;
    rb_unblock_function_t *unblock;
    void *unblock_data;
    int flags;

    bool made, called_back;
    bool unchecked; /* for interrupts since it was made */
    struct rb_fiber_scheduler_blocking_operation_state outcome;
};

struct nogvl_job {
    struct offload offload;
    const struct nogvl_call *call;
    sigset_t signal_mask;
    struct library_values library_values; /* core/library_state.c */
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

    /* core/library_state.c */
    struct library_values own_values;
    library_values_borrow(&job->library_values, &own_values);

    pthread_sigmask(SIG_SETMASK, &job->signal_mask, &own_mask);
    errno = 0;

    void *result = nogvl_run_escapably(job);
    int error = errno;

    pthread_sigmask(SIG_SETMASK, &own_mask, NULL);
    library_values_return(&job->library_values, &own_values); /* core/library_state.c */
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
    library_values_get(&job.library_values); /* core/library_state.c */
    if (offload_submit(offload, nogvl_run, &job)) return;

    call->made = true;
    int state = offload_finish(offload);
    if (state && (offload->abandoned || !(call->flags & RB_NOGVL_INTR_FAIL))) rb_jump_tag(state);

    /* Such a caller checks for interrupts itself, and takes NULL for "not called". */
    if (state) offload_postpone(offload, state, false);
    call->called_back = offload->called_back;
    call->outcome.result = offload->job.started ? offload->job.result : NULL;
    call->outcome.saved_errno = offload->job.error;
}

/* Leaves the check for interrupts after the call to the caller. */
static void
nogvl_in_place(struct scheduler *s, struct nogvl_call *call)
{
    struct rb_builtin_call here = {.scheduler = s, .function = call->function, .data = call->data};

    call->outcome.result = in_place_call(&here, call->unblock, call->unblock_data, call->flags);
    call->outcome.saved_errno = errno;
    call->called_back = here.called_back;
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

    /* As a brief one, so that an override can also simply call the work. */
    return rb_fiber_scheduler_blocking_operation_wait(offer->task->scheduler->front, call->function, call->data, call->unblock, call->unblock_data,
                                                      call->flags | RB_NOGVL_BRIEF, &call->outcome);
}

static VALUE
nogvl_withdraw_offer(VALUE argument)
{
    const struct nogvl_offer *offer = (struct nogvl_offer *)argument;

    offer->task->offered_call = offer->outer;
    VM_PINS(GET_EC())--;
    return Qnil;
}

static void
nogvl_perform(struct scheduler *s, struct nogvl_call *call)
{
    struct nogvl_offer offer = {s->current, call, s->current->offered_call};
    VALUE scheduler = s->self;

    if (!override_applies_p(s, HOOK_BLOCKING_OPERATION_WAIT)) {
        nogvl_offload(s, call);
        return;
    }

    s->current->offered_call = call;
    VM_PINS(GET_EC())++;
    rb_ensure(nogvl_offer, (VALUE)&offer, nogvl_withdraw_offer, (VALUE)&offer);
    call->made = true;
    RB_GC_GUARD(scheduler);
}

#include "scheduler/blocking/slow_call.c"

/* Returns false if rb_nogvl is to make the call itself. */
bool
rb_builtin_scheduler_nogvl(void *(*function)(void *), void *data, rb_unblock_function_t *unblock, void *unblock_data, int flags, void **result)
{
    struct scheduler *s = current_scheduler();
    struct nogvl_call call = {function, data, unblock, unblock_data, flags};

    if (flags & RB_NOGVL_BRIEF || scheduler_blocking_p(s)) return false;

    if (flags & RB_NOGVL_OFFLOAD_SAFE) nogvl_perform(s, &call);
    else if (s->blocking->threshold) slow_call_perform(s, &call); /* blocking/slow_call.c */
    if (!call.made && !ccan_list_empty(&s->current->timeouts)) nogvl_in_place(s, &call);
    if (!call.made) return false;

    if (call.unchecked && !(flags & RB_NOGVL_INTR_FAIL)) vm_check_interrupts_blocking(GET_EC());
    *result = call.outcome.result;
    errno = call.outcome.saved_errno;
    return true;
}

/* Ruby code needs a Ruby thread. */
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
    struct nogvl_call *call = s->current->offered_call;

    /* Core's own work, passed on by an override. */
    if (call && !call->made && vm_c_proc_p(work)) {
        nogvl_offload(s, call);
        return call->made ? Qnil : rb_funcall(work, idCall, 0);
    }

    if (!rb_respond_to(work, idCall)) rb_raise(rb_eTypeError, "wrong argument type %"PRIsVALUE" (expected a callable)", rb_obj_class(work));

    VALUE thread = rb_thread_create(ruby_work_run, (void *)work);
    return rb_ensure(ruby_work_value, thread, ruby_work_stop, thread);
}
