/* IO#write to a socket, without its lock and its copy of the string.
 *
 * Most such writes fit at once. That is safe because the GVL is held from the
 * look at the lock to the end of the system call, and no Ruby code, allocation or
 * interrupt check comes between: no thread, fiber, GC or extension can write to
 * the IO or change the string. If only a part fits, the lock is taken before
 * anything else can run, so the rest still follows it directly.
 */

struct direct_write {
    struct rb_io *io;
    VALUE string;
    long written;
};

static VALUE
direct_write_rest(VALUE argument)
{
    struct direct_write *write = (struct direct_write *)argument;
    VALUE frozen = rb_str_new_frozen(write->string);

    while (write->written < RSTRING_LEN(frozen)) {
        ssize_t count = transfer_write(write->io, RSTRING_PTR(frozen) + write->written, RSTRING_LEN(frozen) - write->written);

        if (count < 0) return (VALUE)(ssize_t)-1;
        write->written += count;
    }
    RB_GC_GUARD(frozen);
    return (VALUE)write->written;
}

/* Returns false if the caller must take the usual way. */
bool
rb_builtin_scheduler_write_string(struct rb_io *io, VALUE string, long *result)
{
    struct scheduler *s = current_scheduler();
    long size = RSTRING_LEN(string);

    if (io->scheduling.file_kind != FILE_SOCKET || !ruby_backend_linux_calls || !size || (size_t)size >= LARGE_TRANSFER) return false;
    if (!(io->mode & FMODE_SYNC) || io->wbuf.len || NIL_P(io->write_lock) || RTEST(rb_mutex_locked_p(io->write_lock))) return false;
    if (!descriptor_free_to_write_p(s, io->fd, size) || override_applies_p(s, HOOK_IO_WRITE)) return false;
    if (wait_due_p(s)) return false;

    ssize_t count = send(io->fd, RSTRING_PTR(string), size, MSG_DONTWAIT);
    if (count < 0 && (would_block_p(errno) || errno == EINTR || errno == ENOTSOCK)) return false;

    struct direct_write write = {io, string, (long)count};
    *result = count < 0 || count == size ? (long)operation_result(count) : (long)rb_mutex_synchronize(io->write_lock, direct_write_rest, (VALUE)&write);
    return true;
}
