/* The hooks that move bytes to and from an IO::Buffer, as Ruby code calls them. */

static size_t
buffer_size_argument(VALUE value, const char *name)
{
    ssize_t size = NUM2SSIZET(value);

    if (size < 0) rb_raise(rb_eArgError, "%s can't be negative!", name);
    return (size_t)size;
}

static VALUE
buffer_hook(int argc, VALUE *argv, VALUE self, int direction, bool positional)
{
    rb_check_arity(argc, 3 + positional, 4 + positional);

    rb_off_t from = positional ? NUM2OFFT(argv[2]) : 0;
    size_t length = buffer_size_argument(argv[2 + positional], "Length");
    size_t offset = argc == 4 + positional ? buffer_size_argument(argv[3 + positional], "Offset") : 0;

    own_scheduler(self);
    return buffer_transfer(argv[0], argv[1], positional ? &from : NULL, length, offset, direction);
}

/*
 *  call-seq:
 *    io_read(io, buffer, length, offset = 0) -> integer
 *
 *  Reads into +buffer+ from +offset+ on: at least +length+ bytes unless +io+
 *  ends first, and more if there is room. A +length+ of 0 means one attempt.
 *  Returns the number of bytes, or a negated errno.
 */
static VALUE
scheduler_io_read(int argc, VALUE *argv, VALUE self)
{
    return buffer_hook(argc, argv, self, POLLIN, false);
}

/*
 *  call-seq:
 *    io_write(io, buffer, length, offset = 0) -> integer
 *
 *  Writes from +buffer+ as #io_read reads into it.
 */
static VALUE
scheduler_io_write(int argc, VALUE *argv, VALUE self)
{
    return buffer_hook(argc, argv, self, POLLOUT, false);
}

/*
 *  call-seq:
 *    io_pread(io, buffer, from, length, offset = 0) -> integer
 *
 *  Like #io_read, at position +from+ of the file, whose own position stays.
 */
static VALUE
scheduler_io_pread(int argc, VALUE *argv, VALUE self)
{
    return buffer_hook(argc, argv, self, POLLIN, true);
}

/*
 *  call-seq:
 *    io_pwrite(io, buffer, from, length, offset = 0) -> integer
 *
 *  Like #io_write, at position +from+ of the file, whose own position stays.
 */
static VALUE
scheduler_io_pwrite(int argc, VALUE *argv, VALUE self)
{
    return buffer_hook(argc, argv, self, POLLOUT, true);
}

static void
Init_scheduler_buffer_hooks(void)
{
#if 0 /* for RDoc */
    cFiber = rb_define_class("Fiber", rb_cObject);
    cScheduler = rb_define_class_under(cFiber, "BuiltinScheduler", rb_cObject);
#endif
    rb_define_method(cScheduler, "io_read", scheduler_io_read, -1);
    rb_define_method(cScheduler, "io_write", scheduler_io_write, -1);
    rb_define_method(cScheduler, "io_pread", scheduler_io_pread, -1);
    rb_define_method(cScheduler, "io_pwrite", scheduler_io_pwrite, -1);
}
