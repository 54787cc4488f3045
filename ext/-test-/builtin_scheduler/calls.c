/* What C extensions do, for test/fiber/builtin. */

#include "ruby/ruby.h"
#include "ruby/debug.h"
#include "ruby/io.h"
#include "ruby/thread.h"

#include <errno.h>
#include <unistd.h>

#if defined(__linux__) && defined(__has_include)
# if __has_include(<linux/seccomp.h>)
#  include <linux/filter.h>
#  include <linux/seccomp.h>
#  include <signal.h>
#  include <stddef.h>
#  include <sys/prctl.h>
#  include <sys/syscall.h>
#  if defined(SYS_preadv2) && defined(SYS_clone3)
#   define CAN_FAKE_CALLS 1
#  endif
# endif
#endif

static VALUE
bug_wait_for(VALUE self, VALUE seconds)
{
    rb_thread_wait_for(rb_time_interval(seconds));
    return Qnil;
}

/* Pushes the caller's thread onto `waiters` and sleeps, as a condition variable written in C does. */
static VALUE
bug_mutex_sleep(VALUE self, VALUE mutex, VALUE waiters)
{
    rb_ary_push(waiters, rb_thread_current());
    return rb_mutex_sleep(mutex, Qnil);
}

static VALUE
bug_wait_for_single_fd(VALUE self, VALUE fd, VALUE events, VALUE seconds)
{
    struct timeval timeout = rb_time_interval(seconds);
    int ready = rb_wait_for_single_fd(NUM2INT(fd), NUM2INT(events), &timeout);

    return INT2NUM(ready < 0 ? -errno : ready);
}

struct select_call {
    int fd;
    rb_fdset_t set;
    struct timeval timeout;
};

static VALUE
select_readable(VALUE argument)
{
    struct select_call *call = (struct select_call *)argument;
    int count = rb_thread_fd_select(call->fd + 1, &call->set, NULL, NULL, &call->timeout);

    return rb_assoc_new(INT2NUM(count < 0 ? -errno : count), count > 0 && rb_fd_isset(call->fd, &call->set) ? Qtrue : Qfalse);
}

static VALUE
select_free(VALUE argument)
{
    rb_fd_term(&((struct select_call *)argument)->set);
    return Qnil;
}

static VALUE
bug_fd_select(VALUE self, VALUE fd, VALUE seconds)
{
    struct select_call call = {.fd = NUM2INT(fd), .timeout = rb_time_interval(seconds)};

    rb_fd_init(&call.set);
    rb_fd_set(call.fd, &call.set);
    return rb_ensure(select_readable, (VALUE)&call, select_free, (VALUE)&call);
}

/* As a C library does, without telling Ruby. */
static VALUE
bug_close(VALUE self, VALUE fd)
{
    return INT2NUM(close(NUM2INT(fd)));
}

static volatile VALUE *lent_slot;

static VALUE
slot_withdraw(VALUE unused)
{
    lent_slot = NULL;
    return Qnil;
}

/* Yields, and returns what `store` has put on this stack meanwhile. */
static VALUE
bug_lend_slot(VALUE self)
{
    volatile VALUE slot = Qnil;

    lent_slot = &slot;
    rb_ensure(rb_yield, Qnil, slot_withdraw, Qnil);
    return slot; /* NOLINT(clang-analyzer-core.StackAddressEscape): slot_withdraw has taken it back */
}

static VALUE
bug_store(VALUE self, VALUE text)
{
    if (!lent_slot) rb_raise(rb_eRuntimeError, "no slot is lent");

    *lent_slot = rb_str_dup(StringValue(text));
    return Qnil;
}

static VALUE
bug_current_thread(VALUE self)
{
    return rb_thread_current();
}

static VALUE
bug_thread_local(VALUE self, VALUE thread, VALUE key)
{
    return rb_thread_local_aref(thread, rb_to_id(key));
}

static VALUE
bug_set_thread_local(VALUE self, VALUE thread, VALUE key, VALUE value)
{
    return rb_thread_local_aset(thread, rb_to_id(key), value);
}

static VALUE
bug_wake_thread(VALUE self, VALUE thread)
{
    return rb_thread_wakeup_alive(thread);
}

static VALUE
bug_kill_thread(VALUE self, VALUE thread)
{
    return rb_thread_kill(thread);
}

/* The labels of a thread's frames, innermost first. nil means the caller. */
static VALUE
bug_profile(VALUE self, VALUE thread)
{
    enum {LIMIT = 64};
    VALUE frames[LIMIT], labels = rb_ary_new();
    int lines[LIMIT];
    int count = NIL_P(thread) ? rb_profile_frames(0, LIMIT, frames, lines) : rb_profile_thread_frames(thread, 0, LIMIT, frames, lines);

    for (int i = 0; i < count; i++) rb_ary_push(labels, rb_profile_frame_method_name(frames[i]));
    return labels;
}

static void
record_call(rb_event_flag_t event, VALUE names, VALUE self, ID name, VALUE klass)
{
    rb_ary_push(names, ID2SYM(rb_frame_this_func()));
}

/* The Ruby methods that `thread` calls while the block runs. */
static VALUE
bug_calls_of(VALUE self, VALUE thread)
{
    VALUE names = rb_ary_new();

    rb_thread_add_event_hook(thread, record_call, RUBY_EVENT_CALL, names);
    rb_yield_values(0);
    rb_thread_remove_event_hook(thread, record_call);
    return names;
}

/* Keeps a number with a thread, as profilers do. Returns the one before it. */
static VALUE
bug_swap_specific(VALUE self, VALUE thread, VALUE number)
{
    static rb_internal_thread_specific_key_t key = -1;

    if (key < 0) key = rb_internal_thread_specific_key_create();

    VALUE before = SIZET2NUM((size_t)rb_internal_thread_specific_get(thread, key));
    rb_internal_thread_specific_set(thread, key, (void *)NUM2SIZET(number));
    return before;
}

#ifdef CAN_FAKE_CALLS
/* It applies to this thread and those that it starts. False if the kernel refuses. */
static bool
filter_calls(struct sock_filter *steps, unsigned short count)
{
    struct sock_fprog program = {.len = count, .filter = steps};

    return prctl(PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L) == 0 && prctl(PR_SET_SECCOMP, (long)SECCOMP_MODE_FILTER, &program) == 0;
}

/* From now on the system call fails with `error`, or returns 0 if that is 0. */
static bool
fake_call(unsigned int number, unsigned int error)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };

    return filter_calls(steps, sizeof(steps) / sizeof(*steps));
}

/* Delays each system call by some microseconds, which widens the races before it. */
static VALUE
bug_slow_calls(VALUE self)
{
    enum {COUNT = 2000};
    static struct sock_filter steps[COUNT];

    /* With no argument read, the kernel would cache the verdict. */
    steps[0] = (struct sock_filter)BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args));
    for (int i = 1; i < COUNT - 1; i++) steps[i] = (struct sock_filter)BPF_STMT(BPF_ALU | BPF_DIV | BPF_K, 3);
    steps[COUNT - 1] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
    return filter_calls(steps, COUNT) ? Qtrue : Qfalse;
}

/* As Linux 5.9 and 5.10 may answer a read with RWF_NOWAIT. */
static VALUE
bug_fake_early_eof(VALUE self)
{
    return fake_call(SYS_preadv2, 0) ? Qtrue : Qfalse;
}

static VALUE
bug_fake_thread_limit(VALUE self)
{
    return fake_call(SYS_clone, EAGAIN) && fake_call(SYS_clone3, EAGAIN) ? Qtrue : Qfalse;
}
#else
# define bug_slow_calls rb_f_notimplement
# define bug_fake_early_eof rb_f_notimplement
# define bug_fake_thread_limit rb_f_notimplement
#endif

#if defined(CAN_FAKE_CALLS) && defined(__x86_64__)
static void
call_without_flags(int number, siginfo_t *info, void *context)
{
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    bool reads = info->si_syscall == SYS_preadv2, positioned = registers[REG_R10] != -1;
    long call = positioned ? (reads ? SYS_preadv : SYS_pwritev) : (reads ? SYS_readv : SYS_writev);
    long result = syscall(call, registers[REG_RDI], registers[REG_RSI], registers[REG_RDX], registers[REG_R10], 0L);

    registers[REG_RAX] = result < 0 ? -errno : result;
}

/* As gVisor's pipes treat the flags of preadv2 and pwritev2. */
static VALUE
bug_fake_ignored_flags(VALUE self)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_preadv2, 1, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_pwritev2, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };

    sigaction(SIGSYS, &(struct sigaction){.sa_sigaction = call_without_flags, .sa_flags = SA_SIGINFO}, NULL);
    return filter_calls(steps, sizeof(steps) / sizeof(*steps)) ? Qtrue : Qfalse;
}
#else
# define bug_fake_ignored_flags rb_f_notimplement
#endif

/* Leaves $! set, as careless extensions do. */
static VALUE
bug_swallow(VALUE self)
{
    return rb_protect(rb_yield, Qnil, NULL);
}

void
Init_builtin_scheduler_calls(VALUE module)
{
    rb_define_module_function(module, "wait_for", bug_wait_for, 1);
    rb_define_module_function(module, "mutex_sleep", bug_mutex_sleep, 2);
    rb_define_module_function(module, "wait_for_single_fd", bug_wait_for_single_fd, 3);
    rb_define_module_function(module, "fd_select", bug_fd_select, 2);
    rb_define_module_function(module, "swallow", bug_swallow, 0);
    rb_define_module_function(module, "close", bug_close, 1);
    rb_define_module_function(module, "lend_slot", bug_lend_slot, 0);
    rb_define_module_function(module, "store", bug_store, 1);
    rb_define_module_function(module, "current_thread", bug_current_thread, 0);
    rb_define_module_function(module, "thread_local", bug_thread_local, 2);
    rb_define_module_function(module, "set_thread_local", bug_set_thread_local, 3);
    rb_define_module_function(module, "wake_thread", bug_wake_thread, 1);
    rb_define_module_function(module, "kill_thread", bug_kill_thread, 1);
    rb_define_module_function(module, "profile", bug_profile, 1);
    rb_define_module_function(module, "calls_of", bug_calls_of, 1);
    rb_define_module_function(module, "swap_specific", bug_swap_specific, 2);
    rb_define_module_function(module, "slow_calls", bug_slow_calls, 0);
    rb_define_module_function(module, "fake_early_eof", bug_fake_early_eof, 0);
    rb_define_module_function(module, "fake_ignored_flags", bug_fake_ignored_flags, 0);
    rb_define_module_function(module, "fake_thread_limit", bug_fake_thread_limit, 0);
}
