#ifndef INTERNAL_SCHEDULER_BUILTIN_H                     /*-*-C-*-vi:se ft=c:*/
#define INTERNAL_SCHEDULER_BUILTIN_H
/**
 * @copyright  This  file  is   a  part  of  the   programming  language  Ruby.
 *             Permission  is hereby  granted,  to  either redistribute  and/or
 *             modify this file, provided that  the conditions mentioned in the
 *             file COPYING are met.  Consult the file for details.
 * @brief      Every way into Fiber::BuiltinScheduler from the rest of the VM.
 *
 * Each call must be guarded by one of the RB_BUILTIN_SCHEDULER_*_P macros.
 * They are constant false where there is no backend, and the functions then
 * do not exist. All need the GVL unless they say otherwise.
 */
#include "ruby/ruby.h"
#include "ruby/thread.h"

#if defined(BUILTIN_SCHEDULER_EPOLL) || defined(BUILTIN_SCHEDULER_KQUEUE)
# define USE_BUILTIN_SCHEDULER 1
#else
# define USE_BUILTIN_SCHEDULER 0
#endif

struct addrinfo;
struct hostent;
struct iovec;
struct rb_execution_context_struct;
struct rb_io;
struct rb_thread_struct;
struct sockaddr;

/* `th` has the built-in scheduler installed. */
#define RB_BUILTIN_SCHEDULER_INSTALLED_P(th) (USE_BUILTIN_SCHEDULER && (th)->builtin_scheduler)
/* `object` is an instance of it. */
#define RB_BUILTIN_SCHEDULER_P(object) (USE_BUILTIN_SCHEDULER && rb_builtin_scheduler_p(object))
/* The current fiber is non-blocking and waits through it. */
#define RB_BUILTIN_SCHEDULER_CURRENT_P() (RB_BUILTIN_SCHEDULER_IN_USE_P() && rb_builtin_scheduler_current_p())
/* Some thread has it installed. */
#define RB_BUILTIN_SCHEDULER_IN_USE_P() (USE_BUILTIN_SCHEDULER && RB_UNLIKELY(ruby_builtin_scheduler_count))
/* `ec` is the first fiber of a task, or is parked. */
#define RB_BUILTIN_SCHEDULER_TASK_P(ec) (USE_BUILTIN_SCHEDULER && (ec)->scheduler_task)

/* Flags for the functions that take a struct rb_io. */
enum {
    RB_BUILTIN_IO_ONCE = 1,     /* fail with EAGAIN rather than wait */
    RB_BUILTIN_IO_WHOLE = 2,    /* do not stop where a file's cached part ends */
    RB_BUILTIN_IO_DONTWAIT = 4, /* the call cannot block, whatever the descriptor's mode */
};

/* Installing and ending. */
bool rb_builtin_scheduler_p(VALUE object);
VALUE rb_builtin_scheduler_new(void);
void rb_builtin_scheduler_check_installable(VALUE scheduler);
void rb_builtin_scheduler_check_removable(struct rb_thread_struct *th);
void rb_builtin_scheduler_install(VALUE scheduler);
void rb_builtin_scheduler_uninstall(struct rb_thread_struct *th);
void rb_builtin_scheduler_thread_failed(struct rb_thread_struct *th);
void rb_builtin_scheduler_atfork(struct rb_thread_struct *th);
void rb_builtin_scheduler_describe_deadlock(struct rb_thread_struct *th, VALUE message);

/* Hooks that call an override themselves. */
VALUE rb_builtin_scheduler_kernel_sleep(VALUE scheduler, int argc, VALUE *argv);
VALUE rb_builtin_scheduler_block(VALUE scheduler, VALUE blocker, VALUE timeout);

/* Hooks. Qundef means that Ruby code overrides the hook and must be called. */
VALUE rb_builtin_scheduler_fiber(VALUE scheduler, int argc, VALUE *argv, int kw_splat);
VALUE rb_builtin_scheduler_unblock(VALUE scheduler, VALUE blocker, VALUE fiber);
VALUE rb_builtin_scheduler_io_wait(VALUE scheduler, VALUE io, VALUE events, VALUE timeout);
VALUE rb_builtin_scheduler_process_wait(VALUE scheduler, rb_pid_t pid, int flags);
VALUE rb_builtin_scheduler_io_buffer(VALUE scheduler, VALUE io, VALUE buffer, const rb_off_t *from,
                                     size_t length, size_t offset, int direction);

/* Hooks that core need not call unless they are overridden: its own code for
 * them waits through the functions below. */
enum rb_builtin_scheduler_bypass {
    RB_BUILTIN_BYPASS_IO_WAIT,
    RB_BUILTIN_BYPASS_IO_SELECT,
    RB_BUILTIN_BYPASS_ADDRESS_RESOLVE,
};
#define RB_BUILTIN_SCHEDULER_BYPASS_P(scheduler, hook) \
    (USE_BUILTIN_SCHEDULER && rb_builtin_scheduler_bypass_p(scheduler, RB_BUILTIN_BYPASS_##hook))
extern size_t ruby_builtin_scheduler_method_serial; /* changes with any method table */

/* Fibers. */
void rb_builtin_scheduler_task_begin(struct rb_execution_context_struct *ec);
NORETURN(void rb_builtin_scheduler_task_finish(struct rb_execution_context_struct *ec, int state, VALUE value));
bool rb_builtin_scheduler_task_raise(struct rb_execution_context_struct *ec, VALUE exception);
bool rb_builtin_scheduler_task_kill(struct rb_execution_context_struct *ec);
bool rb_builtin_scheduler_task_begin_scan(const struct rb_execution_context_struct *ec);
void rb_builtin_scheduler_task_mark(const struct rb_execution_context_struct *ec);
size_t rb_builtin_scheduler_take_wanted_bytes(void);
struct rb_execution_context_struct *rb_builtin_scheduler_task_base(struct rb_thread_struct *th);

/* Interrupts. */
bool rb_builtin_scheduler_redirect_interrupt(struct rb_thread_struct *th, VALUE error);
bool rb_builtin_scheduler_run_main_interrupts(struct rb_thread_struct *th, bool signals);
void rb_builtin_scheduler_thread_woken(struct rb_thread_struct *th);
void rb_builtin_scheduler_resume_preempted(void);
VALUE rb_builtin_scheduler_shield(VALUE (*function)(VALUE), VALUE argument);
VALUE rb_builtin_scheduler_relock(VALUE (*function)(VALUE), VALUE mutex);

/* Sleeping and locking. */
void rb_builtin_scheduler_checkpoint(void);
void rb_builtin_scheduler_pass(void);
void rb_builtin_scheduler_sleep(const struct timeval *timeout);
void rb_builtin_scheduler_mutex_unlock(VALUE mutex);
bool rb_builtin_scheduler_mutex_sleep(VALUE mutex, VALUE timeout);
bool rb_builtin_scheduler_mutex_wait_blocking(VALUE mutex);

/* Descriptors. `from` is NULL for the file's own position. */
ssize_t rb_builtin_scheduler_read(struct rb_io *io, void *base, size_t size, const rb_off_t *from, int flags);
ssize_t rb_builtin_scheduler_write(struct rb_io *io, const void *base, size_t size, const rb_off_t *from, int flags);
ssize_t rb_builtin_scheduler_writev(struct rb_io *io, const struct iovec *iov, int count);
ssize_t rb_builtin_scheduler_write_at_once(struct rb_io *io, const void *base, size_t size);
int rb_builtin_scheduler_fd_wait(int fd, int events, const struct timeval *timeout);
int rb_builtin_scheduler_fd_select(int max, rb_fdset_t *read, rb_fdset_t *write, rb_fdset_t *except,
                                   const struct timeval *timeout, const VALUE ios[3]);
void rb_builtin_scheduler_fd_closing(int fd);
void rb_builtin_scheduler_io_close(VALUE io);

/* Calls that would block. */
VALUE rb_builtin_scheduler_read_file(VALUE path);
bool rb_builtin_scheduler_fifo_p(const char *path, int flags);
int rb_builtin_scheduler_fifo_open(VALUE path, int flags);
bool rb_builtin_scheduler_lingers_p(int fd);
int rb_builtin_scheduler_linger(int fd);
int rb_builtin_scheduler_io_lock(struct rb_io *io, rb_blocking_function_t *function, void *try_argument, void *wait_argument);
VALUE rb_builtin_scheduler_io_offload(struct rb_io *io, rb_blocking_function_t *function, void *argument);
const char *rb_builtin_scheduler_copy_stream(struct rb_io *source, struct rb_io *destination,
                                             rb_off_t length, rb_off_t from, rb_off_t *total);
void *rb_builtin_scheduler_offload(void *(*function)(void *), void *data,
                                   rb_unblock_function_t *unblock, void *unblock_data, int flags);
/* Without the GVL. False unless the caller is one of the scheduler's workers. */
bool rb_builtin_scheduler_call_with_gvl(void *(*function)(void *), void *data, void **result);

RUBY_SYMBOL_EXPORT_BEGIN
/* Also for ext/socket. */
RUBY_EXTERN size_t ruby_builtin_scheduler_count;
bool rb_builtin_scheduler_current_p(void);
bool rb_builtin_scheduler_bypass_p(VALUE scheduler, enum rb_builtin_scheduler_bypass hook);
VALUE rb_builtin_scheduler_io_call(struct rb_io *io, rb_blocking_function_t *function, void *argument,
                                   int direction, int flags);
int rb_builtin_scheduler_getaddrinfo(const char *node, const char *service, const struct addrinfo *hints, struct addrinfo **result);
int rb_builtin_scheduler_getnameinfo(const struct sockaddr *address, size_t address_size,
                                     char *host, size_t host_size, char *service, size_t service_size, int flags);
struct hostent *rb_builtin_scheduler_gethost(const char *key, size_t size, int family, VALUE *keeper);
int rb_builtin_scheduler_start_lookup(const char *node, int family, void *(*function)(void *), void *data);
RUBY_SYMBOL_EXPORT_END

#endif /* INTERNAL_SCHEDULER_BUILTIN_H */
