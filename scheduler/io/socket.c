/* ext/socket's calls: accept, connect, and the families of send and recv. */

struct socket_call {
    rb_blocking_function_t *function;
    void *argument;
    int *flags; /* the MSG_* flags that `function` uses, if it has any */
    size_t send_size;
};

/* Whether MSG_DONTWAIT can be added without changing the result. It would cut a long message or
 * a MSG_WAITALL short, which blocking mode does not. Only Linux heeds it for every call. */
static inline bool
socket_takes_dontwait_p(const struct socket_call *call)
{
    return ruby_backend_linux_calls && call->flags && (*call->flags & MSG_DONTWAIT || (!(*call->flags & MSG_WAITALL) && call->send_size <= PIPE_BUF));
}

static ssize_t
socket_attempt(struct operation *op)
{
    const struct socket_call *call = op->argument;
    struct rb_io *io = op->io;
    bool impatient = call->flags && *call->flags & MSG_DONTWAIT;
    ssize_t result;

    if (UNLIKELY(io->scheduling.file_kind == FILE_UNKNOWN)) io->scheduling.file_kind = socket_kind_of(io->fd);
    file_kind_refresh(io);
    if (call_server && op->direction == POLLOUT) call_server->settle(op->scheduler);

    bool tuned = io->scheduling.file_kind == FILE_TUNED_SOCKET && call->flags && !impatient;
    if (socket_takes_dontwait_p(call) && !(tuned && blocking_mode_p(io->fd))) {
        int flags = *call->flags;

        *call->flags |= MSG_DONTWAIT;
        result = (ssize_t)call->function(call->argument);
        *call->flags = flags;
        if (result >= 0 || !op->unannounced || impatient || !would_block_p(errno) || !blocking_mode_p(io->fd)) return result;
    }
    else if (!blocking_mode_p(io->fd)) {
        return (ssize_t)call->function(call->argument);
    }

    bool when_ready = op->direction && !tuned && (impatient || !op->unannounced);
    if (when_ready && !operation_ready_p(op)) return -1;
    if (!operation_offload(op, call->function, call->argument, &result)) offload_refuse(errno);
    return result;
}

VALUE
rb_builtin_scheduler_socket_call(struct rb_io *io, rb_blocking_function_t *function, void *argument, int direction, int *flags, size_t send_size)
{
    struct socket_call call = {function, argument, flags, send_size};
    bool reading = direction == RUBY_IO_READABLE, addressed = direction & RB_BUILTIN_IO_ADDRESSED;
    struct operation op = {
        .scheduler = current_scheduler(),
        .io = io,
        .direction = direction & ALL_EVENTS,
        .attempt = socket_attempt,
        .argument = &call,
        .timeout_message = reading ? "Timed out waiting for IO to become readable!" : "Timed out waiting for IO to become writable!",
        /* Out-of-band data and the like must not queue behind ordinary callers. */
        .once = !direction || (flags && *flags),
        .receives = reading && flags,
        /* Whether a datagram fits depends on its peer, of which poll(2) knows nothing. */
        .unordered = addressed,
        .unannounced = addressed,
    };

    return (VALUE)operation_perform(&op);
}

void
rb_builtin_scheduler_socket_option(struct rb_io *io, int level, int option)
{
    if (socket_option_tunes_p(level, option)) io->scheduling.file_kind = FILE_TUNED_SOCKET;
    if (level == SOL_SOCKET && option == SO_RCVLOWAT) RUBY_ATOMIC_INC(low_water_changes);
}
