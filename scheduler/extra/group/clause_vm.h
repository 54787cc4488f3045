#ifndef SCHEDULER_CLAUSE_VM_H
#define SCHEDULER_CLAUSE_VM_H
/* What cancelling needs of the VM. clause_vm.c defines it. */

#include "scheduler/vm/vm.h"

enum vm_clause {
    VM_CLAUSE_NONE,
    VM_CLAUSE_TIDYING,   /* an ensure clause that was reached normally, or a rescue clause like one */
    VM_CLAUSE_UNWINDING, /* an ensure clause that an exception, a kill or a throw is passing through */
};

/* How far a fiber's stack reaches. All zeros is its start. */
struct vm_extent {
    size_t depth; /* of frames */
    const struct rb_vm_tag *tag;
};

/* What the outermost clause holds. */
struct vm_held {
    VALUE error;  /* an exception, or nil */
    size_t depth; /* of frames */
    VALUE *flags; /* of an ensure clause that anything but a kill is passing through, or NULL */
};

/* Only a frame with a block parameter needs this flag, and an ensure clause has none. */
#define VM_CLAUSE_SEEN VM_FRAME_FLAG_MODIFIED_BLOCK_PARAM

enum vm_clause rb_ec_task_clause(const rb_execution_context_t *ec, struct vm_extent outside, struct vm_held *held);

/* True once for each time that the clause is entered. */
static inline bool
vm_clause_first_sight_p(const struct vm_held *held)
{
    bool first = !(*held->flags & VM_CLAUSE_SEEN);

    *held->flags |= VM_CLAUSE_SEEN;
    return first;
}

static inline struct vm_extent
vm_extent(const rb_execution_context_t *ec)
{
    return (struct vm_extent){RUBY_VM_END_CONTROL_FRAME(ec) - ec->cfp, ec->tag};
}

#endif /* SCHEDULER_CLAUSE_VM_H */
