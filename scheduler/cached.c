/* Reading a whole file that is in the page cache, without an IO.
 *
 * Each open by a fiber starts with a stat, to tell a FIFO. Knowing the kind and
 * the size from that, File.read can do without half of its system calls.
 */

/* Fills `text`, which is one byte longer than the file was. Returns how much
 * there is, or -1 if reading it would wait or fail, or the file has grown. */
static long
cached_file_fill(int fd, VALUE text)
{
    long room = RSTRING_LEN(text), total = 0;

    while (total < room - 1) {
        struct iovec rest = {.iov_base = RSTRING_PTR(text) + total, .iov_len = room - total};
        ssize_t count = transfer_fd_without_waiting(fd, POLLIN, &rest, 1, NULL);

        /* As transfer_on_disk does where nothing tells whether it is cached. */
        if (count < 0 && errno == EOPNOTSUPP && rb_thread_alone()) count = readv(fd, &rest, 1);
        if (count < 0) return -1;
        if (count == 0) break;
        total += count;
    }
    return total < room ? total : -1;
}

/* Returns the bytes, or Qnil if the caller must take the usual way, which also
 * raises any error. */
VALUE
rb_builtin_scheduler_read_file(VALUE path)
{
    struct scheduler *s = current_scheduler();
    struct stat status;

    if (hook_overridden_p(s, HOOK_IO_READ) || hook_overridden_p(s, HOOK_IO_CLOSE)) return Qnil;
    if (wait_due_p(s)) return Qnil;

    path = rb_str_encode_ospath(path);
    if (stat(StringValueCStr(path), &status) < 0 || !S_ISREG(status.st_mode)) return Qnil;
    if (status.st_size <= 0 || status.st_size >= (rb_off_t)LARGE_TRANSFER) return Qnil;

    VALUE text = rb_str_new(NULL, (long)status.st_size + 1);
    int fd = open(RSTRING_PTR(path), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    RB_GC_GUARD(path);
    if (fd < 0) return Qnil;

    long size = cached_file_fill(fd, text);
    close(fd);
    return size < 0 ? Qnil : rb_str_resize(text, size);
}
