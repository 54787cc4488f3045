#ifndef SCHEDULER_VM_H
#define SCHEDULER_VM_H
/* All that the scheduler needs of the VM's private structures. No other layer
 * reads a field of a thread or an execution context, so a port to another Ruby
 * changes this folder, the extras' files named *_vm.*, and the call sites.
 *
 * A fiber is passed around as its execution context. Functions that need the private
 * types of cont.c or thread.c are defined in fiber.c and thread.c here, which those include.
 */

#include "eval_intern.h"
#include "internal/cont.h"
#include "internal/thread.h"
#include "ruby/fiber/scheduler.h"
#include "vm_core.h"

struct scheduler;
struct task;

/* Whether a fiber keeps the thread even while it waits. Each is stronger than the last. */
enum vm_hold {
    VM_NOT_HELD,
    VM_HELD,          /* a fiber that was blocking already, such as the main program's, is in Fiber.blocking */
    VM_HELD_STRICTLY, /* it was stopped at an arbitrary point, so no task may run, even to release a lock */
};

/* fiber.c. `mark` is called whenever the GC marks a task's first fiber. */
void rb_fiber_task_initialize(void (*mark)(const rb_execution_context_t *));
rb_execution_context_t *rb_fiber_task_new(VALUE proc, int argc, const VALUE *argv, int kw_splat, size_t task_size);
rb_execution_context_t *rb_fiber_task_context(VALUE fiber);
rb_execution_context_t *rb_fiber_task_resumer(const rb_execution_context_t *ec);
VALUE rb_fiber_task_proc(const rb_execution_context_t *ec);
bool rb_fiber_task_yielding_p(const rb_execution_context_t *ec);
bool rb_fiber_task_dead_p(const rb_execution_context_t *ec);
void rb_fiber_task_lose_locks(rb_fiber_t *fiber);
void rb_fiber_task_switch(rb_thread_t *th, rb_execution_context_t *to, bool terminate);
VALUE rb_fiber_task_hold(enum vm_hold strength, VALUE (*function)(VALUE), VALUE argument);
void rb_fiber_task_abandon(rb_execution_context_t *ec);

/* stacks.c */
void rb_fiber_task_release_stack(rb_execution_context_t *ec);
size_t rb_fiber_task_spare_stacks(bool unused_lately);
void rb_fiber_task_trim_stacks(size_t count);
bool rb_fiber_task_unmap_stacks(void);

/* thread.c */
void rb_thread_task_sleep(rb_thread_t *th, const uint64_t *timeout, bool deadlockable);
VALUE rb_thread_task_without_gvl(rb_blocking_function_t *function, void *argument, rb_unblock_function_t *unblock, void *unblock_data, bool skippable);
void rb_thread_task_move_mutexes(struct rb_mutex_struct **to, struct rb_mutex_struct **from);
void rb_thread_task_abandon_mutexes(struct rb_mutex_struct **mutexes);
void rb_thread_task_release_mutexes(rb_thread_t *th, struct rb_mutex_struct **(*keeper_of)(const rb_execution_context_t *));
bool rb_thread_task_holds_p(const rb_thread_t *th, VALUE mutex);
bool rb_thread_task_ahead_p(const rb_thread_t *th, VALUE mutex);
bool rb_thread_task_others_stuck_p(const rb_thread_t *th);
void rb_thread_task_kill_others(rb_thread_t *th);

/* Runs `statement`, and sets `state` to the tag of whatever ended it early. */
#define VM_PROTECT(ec, state, statement) do { \
    EC_PUSH_TAG(ec); \
    if (((state) = EC_EXEC_TAG()) == TAG_NONE) { statement; } \
    EC_POP_TAG(); \
} while (0)

#define VM_EACH_THREAD(th) ccan_list_for_each(&GET_RACTOR()->threads.set, th, lt_node)

static inline rb_execution_context_t *
vm_running(const rb_thread_t *th)
{
    return th->ec;
}

static inline rb_thread_t *
vm_thread(const rb_execution_context_t *ec)
{
    return ec->thread_ptr;
}

static inline VALUE
vm_errinfo(const rb_execution_context_t *ec)
{
    return ec->errinfo;
}

static inline void
vm_set_errinfo(rb_execution_context_t *ec, VALUE error)
{
    ec->errinfo = error;
}

/* Until it is unpinned, Fiber.yield, transfer and continuations raise, since we point into its stack. */
static inline void
vm_pin(rb_execution_context_t *ec)
{
    ec->scheduler_pins++;
}

static inline void
vm_unpin(rb_execution_context_t *ec)
{
    VM_ASSERT(ec->scheduler_pins > 0);
    ec->scheduler_pins--;
}

static inline bool
vm_pinned_p(const rb_execution_context_t *ec)
{
    return ec->scheduler_pins;
}

static inline enum vm_hold
vm_hold(const rb_execution_context_t *ec)
{
    return ec->scheduler_hold;
}

static inline void
vm_drop_hold(rb_execution_context_t *ec)
{
    ec->scheduler_hold = VM_NOT_HELD;
}

static inline enum rb_thread_status
vm_status(const rb_thread_t *th)
{
    return th->status;
}

static inline void
vm_set_status(rb_thread_t *th, enum rb_thread_status status)
{
    th->status = status;
}

static inline bool
vm_dying_p(const rb_thread_t *th)
{
    return th->to_kill;
}

/* The current task's pending interrupts, and its handle_interrupt masks. Both are Arrays. */
static inline VALUE
vm_interrupts(const rb_thread_t *th)
{
    return th->pending_interrupt_queue;
}

static inline VALUE
vm_masks(const rb_thread_t *th)
{
    return th->pending_interrupt_mask_stack;
}

/* The *front* is what Fiber.scheduler returns: the scheduler's object, or a proxy for it. */
static inline VALUE
vm_front(const rb_thread_t *th)
{
    return th->scheduler;
}

static inline void
vm_set_front(rb_thread_t *th, VALUE front, const struct rb_fiber_scheduler_hooks *hooks)
{
    th->scheduler = front;
    th->scheduler_hooks = hooks;
}

/* Whether the VM is calling a method of the front, on the current fiber. A
 * method that raised has left its mark behind, so check that it is still running. */
static inline bool
vm_calling_front_p(const rb_thread_t *th)
{
    const rb_execution_context_t *ec = GET_EC();
    const rb_control_frame_t *caller = th->scheduler_caller;

    return caller > ec->cfp && caller < RUBY_VM_END_CONTROL_FRAME(ec) && RUBY_VM_NEXT_CONTROL_FRAME(caller)->self == th->scheduler;
}

static inline void
vm_set_calling_front(rb_thread_t *th, bool calling)
{
    th->scheduler_caller = calling ? GET_EC()->cfp : NULL;
}

static inline struct scheduler *
vm_scheduler(const rb_thread_t *th)
{
    return (struct scheduler *)th->builtin_scheduler;
}

static inline void
vm_set_scheduler(rb_thread_t *th, struct scheduler *s)
{
    th->builtin_scheduler = (struct rb_builtin_scheduler *)s;
}

static inline struct task *
vm_task(const rb_execution_context_t *ec)
{
    return (struct task *)ec->scheduler_task;
}

static inline void
vm_set_task(rb_execution_context_t *ec, struct task *task)
{
    ec->scheduler_task = (struct rb_scheduler_task *)task;
}

static inline VALUE
vm_fiber_object(const rb_execution_context_t *ec)
{
    return rb_fiberptr_self(ec->fiber_ptr);
}

static inline VALUE
vm_thread_object(const rb_thread_t *th)
{
    return th->self;
}

static inline rb_execution_context_t *
vm_root(const rb_thread_t *th)
{
    return rb_fiberptr_get_ec(th->root_fiber);
}

static inline bool
vm_thread_blocking_p(const rb_thread_t *th)
{
    return th->blocking;
}

static inline bool
vm_fiber_blocking_p(const rb_execution_context_t *ec)
{
    return rb_fiberptr_blocking(ec->fiber_ptr);
}

static inline bool
vm_main_thread_p(const rb_thread_t *th)
{
    return th == th->vm->ractor.main_thread;
}

static inline bool
vm_signals_waiting_p(const rb_thread_t *th)
{
    return vm_main_thread_p(th) && rb_signal_buff_size() > 0;
}

/* A trap handler, or a finalizer that runs as a postponed job. */
static inline bool
vm_in_trap_p(const rb_execution_context_t *ec)
{
    return ec->interrupt_mask & TRAP_INTERRUPT_MASK;
}

/* A trap handler, any finalizer, or a trace hook. */
static inline bool
vm_in_handler_p(const rb_execution_context_t *ec)
{
    return ec->interrupt_mask || ec->trace_arg;
}

static inline bool
vm_stream_closed_p(const rb_thread_t *th, VALUE error)
{
    return error == th->vm->special_exceptions[ruby_error_stream_closed];
}

static inline bool
vm_reports_p(const rb_thread_t *th)
{
    return th->report_on_exception;
}

static inline bool
vm_reports_by_default_p(const rb_thread_t *th)
{
    return th->report_on_exception && th->vm->thread_report_on_exception;
}

static inline bool
vm_aborts_p(const rb_thread_t *th)
{
    return th->abort_on_exception || th->vm->thread_abort_on_exception || RTEST(ruby_debug);
}

/* Whether the fiber's next check for interrupts would look at the pending ones. */
static inline bool
vm_interrupt_due_p(const rb_execution_context_t *ec)
{
    return (ec->interrupt_flag & ~ec->interrupt_mask & PENDING_INTERRUPT_MASK) && !ec->raised_flag;
}

/* Makes the thread look at its interrupts again, without waking it. */
static inline void
vm_recheck_interrupts(rb_thread_t *th, rb_execution_context_t *ec)
{
    th->pending_interrupt_queue_checked = 0;
    if (RARRAY_LEN(th->pending_interrupt_queue) > 0) RUBY_VM_SET_INTERRUPT(ec);
}

static inline void
vm_check_interrupts_blocking(rb_execution_context_t *ec)
{
    if (UNLIKELY(RUBY_VM_INTERRUPTED_ANY(ec) || RARRAY_LEN(ec->thread_ptr->pending_interrupt_queue) > 0)) rb_vm_check_ints_blocking(ec);
}

NORETURN(static inline void vm_unwind_task(rb_execution_context_t *ec));

static inline void
vm_unwind_task(rb_execution_context_t *ec)
{
    rb_threadptr_pending_interrupt_clear(ec->thread_ptr); /* as a killed thread does */
    ec->errinfo = RUBY_FATAL_TASK_KILLED;
    EC_JUMP_TAG(ec, TAG_FATAL);
}

static inline void
vm_note_switch(rb_execution_context_t *ec)
{
    EXEC_EVENT_HOOK(ec, RUBY_EVENT_FIBER_SWITCH, ec->thread_ptr->self, 0, 0, 0, Qnil);
}

/* Fields of the thread that each task has its own values for, as a thread would. The
 * current task's values are in the thread, and every other task's are here. */
struct vm_locals {
    VALUE last_status;
    VALUE interrupts, masks; /* false while empty */
    VALUE top_self, top_wrapper; /* false outside `load` with a wrapper */
    struct rb_mutex_struct *mutexes;
};

static inline void
vm_locals_mark(const struct vm_locals *locals)
{
    rb_gc_mark(locals->last_status);
    if (UNLIKELY(locals->interrupts | locals->masks | locals->top_wrapper)) {
        rb_gc_mark(locals->interrupts);
        rb_gc_mark(locals->masks);
        rb_gc_mark(locals->top_self);
        rb_gc_mark(locals->top_wrapper);
    }
}

/* An empty Array stays with the thread, so that most tasks never allocate one. */
static inline void
vm_exchange_array(VALUE *thread_array, VALUE *outgoing, VALUE *incoming)
{
    if (RARRAY_LEN(*thread_array) > 0) {
        if (!*incoming) *incoming = rb_ary_hidden_new(0);
        *outgoing = *thread_array;
    }
    if (*incoming) *thread_array = *incoming;
    *incoming = Qfalse;
}

static inline void
vm_locals_exchange(rb_thread_t *th, struct vm_locals *from, struct vm_locals *to, rb_execution_context_t *to_ec)
{
    if (UNLIKELY(to->interrupts | to->masks | RARRAY_LEN(th->pending_interrupt_queue) | RARRAY_LEN(th->pending_interrupt_mask_stack))) {
        vm_exchange_array(&th->pending_interrupt_queue, &from->interrupts, &to->interrupts);
        vm_exchange_array(&th->pending_interrupt_mask_stack, &from->masks, &to->masks);
        vm_recheck_interrupts(th, to_ec);
    }
    if (UNLIKELY(th->top_wrapper | to->top_wrapper)) {
        from->top_self = th->top_wrapper ? th->top_self : Qfalse;
        from->top_wrapper = th->top_wrapper;
        th->top_self = to->top_wrapper ? to->top_self : th->vm->top_self;
        th->top_wrapper = to->top_wrapper;
        to->top_self = to->top_wrapper = Qfalse;
    }
    if (th->keeping_mutexes || to->mutexes) {
        rb_thread_task_move_mutexes(&from->mutexes, &th->keeping_mutexes);
        rb_thread_task_move_mutexes(&th->keeping_mutexes, &to->mutexes);
    }

    from->last_status = th->last_status;
    th->last_status = to->last_status;
}

static inline bool
vm_holds_mutexes_p(const rb_thread_t *th)
{
    return th->keeping_mutexes;
}

/* Whether the innermost frame is a C extension's, rather than Ruby code or one of Ruby's own
 * methods. Frames of the methods of `ignored` do not count. */
static inline bool
vm_in_extension_p(const rb_execution_context_t *ec, VALUE ignored)
{
    const rb_control_frame_t *frame = ec->cfp;

    while (frame->self == ignored && frame + 1 != RUBY_VM_END_CONTROL_FRAME(ec)) frame = RUBY_VM_PREVIOUS_CONTROL_FRAME(frame);

    const rb_callable_method_entry_t *method = rb_vm_frame_method_entry(frame);
    return VM_FRAME_CFRAME_P(frame) && !(method && METHOD_ENTRY_BASIC(method));
}

static inline bool
vm_c_proc_p(VALUE object)
{
    return RTEST(rb_obj_is_proc(object)) && vm_block_type(vm_proc_block(object)) == block_type_ifunc;
}

/* Whether the method exists, and is not the one that was defined as Ruby started. */
static inline bool
vm_method_replaced_p(VALUE klass, ID name)
{
    const rb_callable_method_entry_t *method = rb_callable_method_entry(klass, name);

    return method && !METHOD_ENTRY_BASIC(method);
}

#endif /* SCHEDULER_VM_H */
