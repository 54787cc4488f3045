/* The hook for names, as Ruby code calls it. */

/*
 *  call-seq:
 *    address_resolve(hostname) -> array or nil
 *
 *  Returns the addresses of +hostname+ as strings, in the order that the
 *  system's resolver gives them, or +nil+ if it has none.
 */
static VALUE
scheduler_address_resolve(VALUE self, VALUE hostname)
{
    StringValueCStr(hostname);
    own_scheduler(self);
    return resolver_from_hook(hostname);
}

static void
Init_scheduler_resolver_hook(void)
{
#if 0 /* for RDoc */
    cFiber = rb_define_class("Fiber", rb_cObject);
    cScheduler = rb_define_class_under(cFiber, "BuiltinScheduler", rb_cObject);
#endif
    rb_define_method(cScheduler, "address_resolve", scheduler_address_resolve, 1);
}
