#ifndef SCHEDULER_CLAUSE_VM_H
#define SCHEDULER_CLAUSE_VM_H
/* What cancelling needs of the VM. clause_vm.c defines it. */

#include "scheduler/vm/vm.h"

enum vm_clause {
    VM_CLAUSE_NONE,
    VM_CLAUSE_TIDYING,   /* an ensure clause that was reached normally, or a rescue clause like one */
    VM_CLAUSE_UNWINDING, /* an ensure clause that an exception, a kill or a throw is passing through */
};

enum vm_clause rb_ec_task_clause(const rb_execution_context_t *ec, size_t depth, VALUE *error);

static inline size_t
vm_frame_count(const rb_execution_context_t *ec)
{
    return RUBY_VM_END_CONTROL_FRAME(ec) - ec->cfp;
}

#endif /* SCHEDULER_CLAUSE_VM_H */
