/* Reading a whole file that is in the page cache, without an IO.
 *
 * Each open by a fiber starts with a stat, to tell a FIFO. Knowing the kind and
 * the size from that, File.read can do without half of its system calls.
 *
 * Nothing else can see the descriptor or the string until the call returns, and no
 * fiber runs meanwhile. If the file is not as the stat said, the usual way decides.
 */

struct cached_file {
    const char *path;
    struct stat status;
    char *bytes; /* one more than the file had */
};

static VALUE
cached_file_stat(void *argument)
{
    struct cached_file *file = argument;

    return stat(file->path, &file->status) == 0 && S_ISREG(file->status.st_mode);
}

/* Returns whether it has read the file, at that very size and without waiting. */
static VALUE
cached_file_read(void *argument)
{
    const struct cached_file *file = argument;
    size_t size = (size_t)file->status.st_size, total = 0;
    int fd = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);

    if (fd < 0) return false;

    while (total < size) {
        struct iovec rest = {.iov_base = file->bytes + total, .iov_len = size + 1 - total};
        ssize_t count = transfer_fd_without_waiting(fd, POLLIN, &rest, 1, NULL);

        /* Where the kernel cannot tell whether it is cached, read in place, as transfer_on_disk does. */
        if (count < 0 && errno == EOPNOTSUPP) count = readv(fd, &rest, 1);
        if (count <= 0) break;
        total += count;
    }
    close(fd);
    return total == size;
}

/* Returns the text, or Qnil if the caller must take the usual way, which also
 * raises any error. */
VALUE
rb_builtin_scheduler_read_file(VALUE path, bool binary)
{
    struct scheduler *s = current_scheduler();
    rb_encoding *encoding = binary ? rb_ascii8bit_encoding() : rb_default_external_encoding();

    if (!rb_enc_asciicompat(encoding) || (!binary && rb_default_internal_encoding())) return Qnil;
    if (override_applies_p(s, HOOK_IO_READ) || override_applies_p(s, HOOK_IO_CLOSE) || wait_due_p(s)) return Qnil;

    path = rb_str_new_frozen(rb_str_encode_ospath(path));

    struct cached_file file = {.path = StringValueCStr(path)};
    if (call_in_place(cached_file_stat, &file) != true) return Qnil;
    if (file.status.st_size <= 0 || file.status.st_size >= (rb_off_t)LARGE_TRANSFER) return Qnil;

    /* The extra byte is the string's terminator. */
    VALUE text = rb_str_new(NULL, (long)file.status.st_size);
    file.bytes = RSTRING_PTR(text);

    bool whole = call_in_place(cached_file_read, &file) == true;
    RB_GC_GUARD(path);
    RB_GC_GUARD(text);
    return whole ? rb_enc_associate(text, encoding) : Qnil;
}
