#ifndef SCHEDULER_TIMEOUT_GEM_VM_H
#define SCHEDULER_TIMEOUT_GEM_VM_H
/* What timeout_gem.c needs of the VM. */

#include "scheduler/vm/vm.h"

struct vm_call {
    VALUE owner;  /* of the method */
    VALUE second; /* its second parameter */
    VALUE callee; /* the receiver of the call that it is making */
};

/* Finds the nearest Ruby method called `name` that has two parameters or more. It does
 * not look beyond an earlier call of the C method that is running. */
static inline bool
vm_find_call(const rb_execution_context_t *ec, ID name, struct vm_call *call)
{
    const rb_method_definition_t *running = rb_vm_frame_method_entry(ec->cfp)->def;

    for (const rb_control_frame_t *frame = RUBY_VM_PREVIOUS_CONTROL_FRAME(ec->cfp); frame != RUBY_VM_END_CONTROL_FRAME(ec); frame = RUBY_VM_PREVIOUS_CONTROL_FRAME(frame)) {
        const rb_callable_method_entry_t *method = rb_vm_frame_method_entry(frame);

        if (!method) continue;
        if (method->def == running) break;
        if (VM_FRAME_TYPE(frame) != VM_FRAME_MAGIC_METHOD || method->def->original_id != name) continue;

        const struct rb_iseq_constant_body *body = ISEQ_BODY(frame->iseq);
        if (body->param.size < 2) continue;

        const VALUE *locals = frame->ep - (body->local_table_size + VM_ENV_DATA_SIZE - 1);
        *call = (struct vm_call){method->owner, locals[1], RUBY_VM_NEXT_CONTROL_FRAME(frame)->self};
        return true;
    }
    return false;
}

#endif /* SCHEDULER_TIMEOUT_GEM_VM_H */
