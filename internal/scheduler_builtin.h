#ifndef INTERNAL_SCHEDULER_BUILTIN_H                     /*-*-C-*-vi:se ft=c:*/
#define INTERNAL_SCHEDULER_BUILTIN_H
/**
 * @copyright  This  file  is   a  part  of  the   programming  language  Ruby.
 *             Permission  is hereby  granted,  to  either redistribute  and/or
 *             modify this file, provided that  the conditions mentioned in the
 *             file COPYING are met.  Consult the file for details.
 * @brief      What the VM tells Fiber::BuiltinScheduler beyond the hooks.
 *
 * Waits reach it through struct rb_fiber_scheduler_hooks, as they reach any scheduler.
 * This header is for what no other scheduler hears of.
 *
 * Each call must be guarded by one of the RB_BUILTIN_SCHEDULER_*_P macros, or by
 * USE_BUILTIN_SCHEDULER if it must run with none installed. They are constant
 * false where there is no backend, and the functions then do not exist. All need
 * the GVL unless they say otherwise.
 */
#include "ruby/ruby.h"
#include "ruby/thread.h"

#if defined(BUILTIN_SCHEDULER_EPOLL) || defined(BUILTIN_SCHEDULER_KQUEUE)
# define USE_BUILTIN_SCHEDULER 1
#else
# define USE_BUILTIN_SCHEDULER 0
#endif

struct rb_execution_context_struct;
struct rb_fiber_struct;
struct rb_io;
struct rb_thread_struct;

/* `th` has the built-in scheduler installed. */
#define RB_BUILTIN_SCHEDULER_INSTALLED_P(th) (USE_BUILTIN_SCHEDULER && (th)->builtin_scheduler)
/* Some thread has it installed. */
#define RB_BUILTIN_SCHEDULER_IN_USE_P() (USE_BUILTIN_SCHEDULER && RB_UNLIKELY(ruby_builtin_scheduler_count))
/* The current fiber waits through it. */
#define RB_BUILTIN_SCHEDULER_CURRENT_P() (RB_BUILTIN_SCHEDULER_IN_USE_P() && rb_builtin_scheduler_current_p())
/* `ec` is the first fiber of a task, or is parked. */
#define RB_BUILTIN_SCHEDULER_TASK_P(ec) (USE_BUILTIN_SCHEDULER && (ec)->scheduler_task)

/* Tasks and their fibers. */
struct rb_execution_context_struct *rb_builtin_scheduler_task_base(struct rb_thread_struct *th);
void rb_builtin_scheduler_task_begin(struct rb_execution_context_struct *ec);
NORETURN(void rb_builtin_scheduler_task_finish(struct rb_execution_context_struct *ec, int state, VALUE value));
void rb_builtin_scheduler_check_jump(struct rb_fiber_struct *target);
void rb_builtin_scheduler_pass(bool polls);
extern size_t ruby_builtin_scheduler_method_serial; /* changes with any method table */

/* Interrupts. */
bool rb_builtin_scheduler_task_interrupt(struct rb_execution_context_struct *ec, VALUE exception);
bool rb_builtin_scheduler_redirect_interrupt(struct rb_thread_struct *th, VALUE error);
bool rb_builtin_scheduler_check_interrupts(struct rb_thread_struct *th, bool signals, bool invited);
void rb_builtin_scheduler_interrupts_checked(struct rb_thread_struct *th);
bool rb_builtin_scheduler_thread_woken(struct rb_thread_struct *th, bool by_name);
VALUE rb_builtin_scheduler_shield(VALUE (*function)(VALUE), VALUE argument, bool abortable);

/* The lives of the thread and the process. */
void rb_builtin_scheduler_mark(const struct rb_thread_struct *th);
bool rb_builtin_scheduler_reserved_fd_p(int fd); /* async-signal-safe */
void rb_builtin_scheduler_atfork(struct rb_thread_struct *th);
/* Calls `fork` for a child that will only exec, and so needs no other fiber's stack. */
rb_pid_t rb_builtin_scheduler_fork_to_exec(rb_pid_t (*fork)(void));

/* Workers. These need no GVL. The first returns false unless it is called on a worker. */
bool rb_builtin_scheduler_call_with_gvl(void *(*function)(void *), void *data, void **result);
VALUE rb_builtin_scheduler_thread_current(void); /* async-signal-safe, as is the next */
enum rb_builtin_worker {RB_BUILTIN_NO_WORKER, RB_BUILTIN_WORKER_RUNNING, RB_BUILTIN_WORKER_INTERRUPTED};
enum rb_builtin_worker rb_builtin_scheduler_worker_state(void);
#define RB_BUILTIN_SCHEDULER_ON_WORKER_P() (RB_BUILTIN_SCHEDULER_IN_USE_P() && !ruby_thread_from_native() && rb_builtin_scheduler_worker_state())

/* A descriptor is about to be closed or replaced. */
enum {
    RB_BUILTIN_FD_CLOSING = 1,  /* its waiters raise, rather than try again on the file that replaces it */
    RB_BUILTIN_FD_NOTICE = 2,   /* another call follows, so do not wait for workers yet */
    RB_BUILTIN_FD_KEEP_GVL = 4,
};
void rb_builtin_scheduler_fd_release(int fd, int flags);

/* Installing and closing. */
VALUE rb_builtin_scheduler_new(void);
bool rb_builtin_scheduler_check_change(VALUE scheduler);
void rb_builtin_scheduler_set(VALUE front);
void rb_builtin_scheduler_thread_failed(struct rb_thread_struct *th);
void rb_builtin_scheduler_exit(void (*finalize)(struct rb_execution_context_struct *), bool before_handlers);
int rb_builtin_scheduler_daemon(int (*daemon)(int, int), int nochdir, int noclose);
void rb_builtin_scheduler_describe_deadlock(struct rb_thread_struct *th, VALUE message);

/* IO that has no hook. */
VALUE rb_builtin_scheduler_io_close(VALUE io, VALUE (*close)(VALUE));
const char *rb_builtin_scheduler_copy_stream(struct rb_io *source, struct rb_io *destination, rb_off_t length, rb_off_t from, rb_off_t *total);

/* Blocking calls that have no hook. */
int rb_builtin_scheduler_open(VALUE path, int flags, mode_t mode, struct rb_io *io);
bool rb_builtin_scheduler_linger(struct rb_io *io, int fd, int *result);
int rb_builtin_scheduler_io_lock(struct rb_io *io, rb_blocking_function_t *function, void *try_argument, void *wait_argument);
VALUE rb_builtin_scheduler_io_sync(struct rb_io *io, rb_blocking_function_t *function, void *argument);
/* Without the GVL, around a `callback` into Ruby. The first may return NULL. */
struct rb_builtin_call *rb_builtin_scheduler_call_pause(struct rb_thread_struct *th, void *(*callback)(void *));
void rb_builtin_scheduler_call_resume(struct rb_builtin_call *call);

/* For extra/ticker. */
void rb_builtin_scheduler_await_peeks(void);

/* For extra/pacing. */
size_t rb_builtin_scheduler_wanted_bytes(void);

/* For extra/direct_write. */
bool rb_builtin_scheduler_write_string(struct rb_io *io, VALUE string, long *result);

/* For extra/cached_read. */
VALUE rb_builtin_scheduler_read_file(VALUE path, bool binary);

/* For extra/identity. */
/* `th` is the Thread of a task, and no thread of its own. */
#define RB_BUILTIN_SCHEDULER_IDENTITY_P(th) (USE_BUILTIN_SCHEDULER && RB_UNLIKELY((th)->host))
/* `th` is a task's Thread, or is running a task. Either way, its `ec` and `status` are not what Ruby code means by it. */
#define RB_BUILTIN_SCHEDULER_SHARED_P(th) (USE_BUILTIN_SCHEDULER && RB_UNLIKELY((th)->identity != (th)))
#define RB_THREAD_HOST(th) (RB_BUILTIN_SCHEDULER_IDENTITY_P(th) ? (th)->host : (th))
#define RB_THREAD_EC(th) (RB_BUILTIN_SCHEDULER_SHARED_P(th) ? rb_builtin_scheduler_view(th).ec : (th)->ec)
#define RB_THREAD_STATUS(th) (RB_BUILTIN_SCHEDULER_SHARED_P(th) ? rb_builtin_scheduler_view(th).status : (th)->status)
/* To C code, a real thread stands for whichever task it is running. So the caller's own thread means the calling task. */
#define RB_THREAD_RUNNING_EC(th) (RB_BUILTIN_SCHEDULER_IDENTITY_P(th) ? rb_builtin_scheduler_view(th).ec : (th)->ec)
#define RB_THREAD_MEANT(thread) (RB_BUILTIN_SCHEDULER_SHARED_P(GET_THREAD()) && (thread) == GET_THREAD()->self ? rb_builtin_scheduler_identity(GET_THREAD()) : (thread))
#define RB_THREAD_OF_HOOK(th, function, data) (RB_BUILTIN_SCHEDULER_INSTALLED_P(th) ? rb_builtin_scheduler_hook_owner(th, function, data) : (th))
struct rb_thread_view {
    struct rb_execution_context_struct *ec;
    VALUE interrupts; /* an Array, or false */
    int status;       /* an enum rb_thread_status */
};
struct rb_thread_view rb_builtin_scheduler_view(struct rb_thread_struct *th);
VALUE rb_builtin_scheduler_identity(struct rb_thread_struct *th);
void rb_builtin_scheduler_identity_interrupt(struct rb_thread_struct *th, VALUE error);
VALUE rb_builtin_scheduler_identity_join(struct rb_thread_struct *th, VALUE limit);
struct rb_thread_struct *rb_builtin_scheduler_hook_owner(struct rb_thread_struct *th, rb_event_hook_func_t function, VALUE data);

/* For extra/cpu_clock. */
void rb_builtin_scheduler_cpu_time(struct timespec *time);

/* For extra/main_waits. */
VALUE rb_builtin_scheduler_hold(VALUE fiber);

/* For extra/group. */
void rb_builtin_scheduler_unwind_through(VALUE (*function)(VALUE), VALUE argument, VALUE passing);

/* For extra/library_state. */
void *rb_builtin_scheduler_load_extension(void *(*load)(const char *), const char *path);

/* For extra/ractor. */
/* Both need the lock of the Ractor that has `waiters`. The first releases it, and returns 0 or
 * the tag of an interrupt, as rb_protect would. The second may be called from any Ractor. */
struct ccan_list_head;
struct rb_ractor_struct;
int rb_builtin_scheduler_ractor_wait(struct rb_ractor_struct *ractor, struct ccan_list_head *waiters, int events);
void rb_builtin_scheduler_ractor_wake(struct ccan_list_head *waiters, int events);

/* For extra/thread_list. */
VALUE rb_builtin_scheduler_complete_list(VALUE threads, VALUE group);
/* Another Ruby thread has found `th` in that list, where it stands for its main program. */
#define RB_THREAD_PROFILED_EC(th) (ruby_thread_from_native() && ruby_thread_from_native() != (th) ? RB_THREAD_EC(th) : RB_THREAD_RUNNING_EC(th))

/* For extra/light. */
/* `th` is a Thread::Light. */
#define RB_BUILTIN_SCHEDULER_LIGHT_P(th) (USE_BUILTIN_SCHEDULER && rb_builtin_scheduler_light_p(th))
/* `th` is the thread that runs those. */
#define RB_BUILTIN_SCHEDULER_HIDDEN_P(th) (USE_BUILTIN_SCHEDULER && rb_builtin_scheduler_hidden_p(th))
/* There is no other thread, or only that one with nothing to run. */
#define RB_THREAD_SEEMS_ALONE_P() (rb_thread_alone() || (RB_BUILTIN_SCHEDULER_IN_USE_P() && rb_builtin_scheduler_idle_host_only_p()))
bool rb_builtin_scheduler_light_p(const struct rb_thread_struct *th);
bool rb_builtin_scheduler_hidden_p(const struct rb_thread_struct *th);
bool rb_builtin_scheduler_idle_host_only_p(void);
VALUE rb_builtin_scheduler_start_light(struct rb_thread_struct *th);

RUBY_SYMBOL_EXPORT_BEGIN
/* These are also for ext/socket. */

RUBY_EXTERN size_t ruby_builtin_scheduler_count;
bool rb_builtin_scheduler_current_p(void);

/* Idle workers count against the limit on processes. This ends them, with or without the GVL.
 * If a new thread or process was just `refused`, it returns whether to try again. */
#define RB_BUILTIN_SCHEDULER_MAKE_ROOM(refused) (USE_BUILTIN_SCHEDULER && rb_builtin_scheduler_make_room(refused))
bool rb_builtin_scheduler_make_room(bool refused);

/* Sockets. */
#define RB_BUILTIN_IO_ADDRESSED 0x100 /* with RUBY_IO_WRITABLE: the message names its peer */
VALUE rb_builtin_scheduler_socket_call(struct rb_io *io, rb_blocking_function_t *function, void *argument,
                                       int direction, int *flags, size_t send_size);
void rb_builtin_scheduler_socket_option(struct rb_io *io, int level, int option);

/* Lookups. */
struct addrinfo;
struct hostent;
struct sockaddr;
/* Here and below, `*result` is for free(3). */
int rb_builtin_scheduler_getaddrinfo(const char *node, const char *service, const struct addrinfo *hints, struct addrinfo **result);
int rb_builtin_scheduler_getnameinfo(const struct sockaddr *address, size_t address_size,
                                     char *host, size_t host_size, char *service, size_t service_size, int flags);
struct hostent *rb_builtin_scheduler_gethost(const char *key, size_t size, int family, VALUE *keeper);
/* Returns 0 or an errno at once. A worker stores the answer and calls `done`. A caller that stops waiting
 * calls the second function. `*ticket` starts as NULL, and must stay valid until both have happened. */
int rb_builtin_scheduler_start_lookup(const char *node, const char *service, const struct addrinfo *hints,
                                      struct addrinfo **result, int *status, void *(*done)(void *), void *data, void **ticket);
void rb_builtin_scheduler_leave_lookup(void **ticket);
bool rb_builtin_scheduler_resolves_p(void);

/* For extra/batch. */
void rb_builtin_scheduler_send_replies(void);

RUBY_SYMBOL_EXPORT_END

#endif /* INTERNAL_SCHEDULER_BUILTIN_H */
