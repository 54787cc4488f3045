/* The hooks that wait for descriptors, as Ruby code calls them. */

/*
 *  call-seq:
 *    io_wait(io, events, timeout = nil) -> integer or false
 *
 *  Parks the current fiber until +io+ is ready for any of +events+, a mask of
 *  IO::READABLE, IO::WRITABLE and IO::PRIORITY, and returns those that it is
 *  ready for. A hang-up or error makes it ready for all, since trying will not
 *  block. Returns +false+ after +timeout+ seconds, or IO#timeout if +nil+.
 */
static VALUE
scheduler_io_wait(int argc, VALUE *argv, VALUE self)
{
    VALUE timeout = rb_check_arity(argc, 2, 3) == 3 ? argv[2] : Qnil;
    VALUE io = rb_io_get_io(argv[0]);
    int events = NUM2INT(argv[1]);

    if (events <= 0 || !(events & ALL_EVENTS)) rb_raise(rb_eArgError, "no events to wait for: %d", events);

    int ready = readiness_wait_io(own_scheduler(self), io, events, timeout);
    if (!ready) return Qfalse;
    return INT2FIX(ready & events ? ready & events : events & ALL_EVENTS);
}

/*
 *  call-seq:
 *    io_select(readables, writables = nil, exceptables = nil, timeout = nil) -> array or nil
 *
 *  Returns what IO.select does, parking the current fiber meanwhile.
 */
static VALUE
scheduler_io_select(int argc, VALUE *argv, VALUE self)
{
    own_scheduler(self);
    return rb_io_select_unhooked(argc, argv);
}

/*
 *  call-seq:
 *    io_close(io) -> true
 *
 *  Closes +io+. Every fiber that waits on it gets an IOError.
 */
static VALUE
scheduler_io_close(VALUE self, VALUE io)
{
    io = rb_io_get_io(io);
    close_from_hook(own_scheduler(self), io);
    return Qtrue;
}

static void
Init_scheduler_wait_hooks(void)
{
#if 0 /* for RDoc */
    cFiber = rb_define_class("Fiber", rb_cObject);
    cScheduler = rb_define_class_under(cFiber, "BuiltinScheduler", rb_cObject);
#endif
    rb_define_method(cScheduler, "io_wait", scheduler_io_wait, -1);
    rb_define_method(cScheduler, "io_select", scheduler_io_select, -1);
    rb_define_method(cScheduler, "io_close", scheduler_io_close, 1);
}
