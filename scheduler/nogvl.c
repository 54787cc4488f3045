/* RB_NOGVL_OFFLOAD_SAFE and the blocking_operation_wait hook. */

struct nogvl_call {
    struct job job;
    int flags;
    bool made;
};

static void
nogvl_offload(struct scheduler *s, struct nogvl_call *call)
{
    struct offload offload = {.scheduler = s, .job = &call->job, .kind = WAIT_OFFLOAD, .target = Qnil};
    struct job *job = &call->job;

    call->made = true;
    if (pool_submit(job)) {
        job->result = rb_nogvl(job->function, job->data, job->unblock, job->unblock_data, call->flags & ~RB_NOGVL_OFFLOAD_SAFE);
        job->error = errno;
        return;
    }

    int state = offload_finish(&offload);
    if (!state) return;
    if (!(call->flags & RB_NOGVL_INTR_FAIL)) rb_jump_tag(state);

    /* Such a caller checks for interrupts itself, and takes NULL for "not called". */
    if (!job->started) job->result = NULL;
    offload_postpone(&offload, state, false);
}

struct nogvl_offer {
    struct scheduler *scheduler;
    struct nogvl_call *call;
    struct nogvl_call *outer;
    struct rb_fiber_scheduler_blocking_operation_state state;
};

static VALUE
nogvl_offer(VALUE argument)
{
    struct nogvl_offer *offer = (struct nogvl_offer *)argument;
    const struct job *job = &offer->call->job;

    /* Without the flag, so that an override can also simply call the work. */
    return rb_fiber_scheduler_blocking_operation_wait(offer->scheduler->self, job->function, job->data, job->unblock, job->unblock_data,
                                                      offer->call->flags & ~RB_NOGVL_OFFLOAD_SAFE, &offer->state);
}

static VALUE
nogvl_withdraw_offer(VALUE argument)
{
    const struct nogvl_offer *offer = (struct nogvl_offer *)argument;

    offer->scheduler->current->offered_call = offer->outer;
    return Qnil;
}

void *
rb_builtin_scheduler_offload(void *(*function)(void *), void *data, rb_unblock_function_t *unblock, void *unblock_data, int flags)
{
    struct scheduler *s = current_scheduler();
    struct nogvl_call call = {
        .job = {.lane = LANE_WORK, .function = function, .data = data, .scheduler = s, .unblock = unblock, .unblock_data = unblock_data},
        .flags = flags,
    };

    if (hook_overridden_p(s, HOOK_BLOCKING_OPERATION_WAIT)) {
        struct nogvl_offer offer = {.scheduler = s, .call = &call, .outer = s->current->offered_call};

        s->current->offered_call = &call;
        rb_ensure(nogvl_offer, (VALUE)&offer, nogvl_withdraw_offer, (VALUE)&offer);
        if (!call.made) {
            call.job.result = offer.state.result;
            call.job.error = offer.state.saved_errno;
        }
    }
    else {
        nogvl_offload(s, &call);
    }

    errno = call.job.error;
    return call.job.result;
}

/* Ruby code needs a Ruby thread. */
static VALUE
ruby_work_run(void *work)
{
    GET_THREAD()->report_on_exception = false;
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
    if (!UNDEF_P(rb_thread_ptr(thread)->value)) return Qnil;

    rb_thread_kill(thread);
    return rb_builtin_scheduler_shield(ruby_work_join, thread);
}

/*
 *  call-seq:
 *    blocking_operation_wait(work) -> object
 *
 *  Calls +work+ on another thread, and parks the current fiber until it has
 *  returned.
 */
static VALUE
scheduler_blocking_operation_wait(VALUE self, VALUE work)
{
    struct scheduler *s = own_scheduler(self);
    struct nogvl_call *call = s->current->offered_call;

    if (call && !call->made && RTEST(rb_obj_is_proc(work)) && vm_block_type(vm_proc_block(work)) == block_type_ifunc) {
        nogvl_offload(s, call); /* core's own work, passed on by an override */
        return Qnil;
    }

    if (!rb_respond_to(work, idCall)) rb_raise(rb_eTypeError, "wrong argument type %"PRIsVALUE" (expected a callable)", rb_obj_class(work));

    VALUE thread = rb_thread_create(ruby_work_run, (void *)work);
    return rb_ensure(ruby_work_value, thread, ruby_work_stop, thread);
}
