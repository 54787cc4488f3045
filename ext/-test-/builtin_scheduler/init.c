#include "ruby/ruby.h"

#define init(name) {void Init_builtin_scheduler_##name(VALUE); Init_builtin_scheduler_##name(module);}

void
Init_builtin_scheduler(void)
{
    VALUE module = rb_define_module_under(rb_define_module("Bug"), "Scheduler");

    TEST_INIT_FUNCS(init);
}
