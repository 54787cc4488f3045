/* Whether a fiber is in the middle of cleaning up, as its frames show. vm_trace.c includes this. */

#include "internal/compile.h"
#include "scheduler/extra/group/clause_vm.h"
#include "vm_callinfo.h"
#include "insns.inc"
#include "insns_info.inc"

static bool
clause_guards_p(const struct iseq_catch_table *table, const rb_iseq_t *clause, size_t pc)
{
    for (unsigned int i = 0; i < table->size; i++) {
        const struct iseq_catch_table_entry *entry = UNALIGNED_MEMBER_PTR(table, entries[i]);

        if (entry->iseq == clause && entry->start < pc && pc <= entry->end) return true;
    }
    return false;
}

/* When nothing is raised, an ensure clause has no frame. The compiler puts a copy of it
 * at each way out of the body, and leaves those out of the ranges that it guards. */
static bool
clause_inline_ensure_p(const rb_control_frame_t *frame)
{
    const struct iseq_catch_table *table = ISEQ_BODY(frame->iseq)->catch_table;
    size_t pc = frame->pc - ISEQ_BODY(frame->iseq)->iseq_encoded;

    for (unsigned int i = 0; table && i < table->size; i++) {
        const struct iseq_catch_table_entry *entry = UNALIGNED_MEMBER_PTR(table, entries[i]);

        if (entry->type == CATCH_TYPE_ENSURE && entry->end < pc && pc <= entry->cont && !clause_guards_p(table, entry->iseq, pc)) return true;
    }
    return false;
}

/* A rescue clause that calls `raise` and has no `retry` does the work of an ensure clause. */
static bool
clause_raises_again_p(const rb_iseq_t *iseq)
{
    const struct rb_iseq_constant_body *body = ISEQ_BODY(iseq);

    for (const VALUE *code = body->iseq_encoded; code < body->iseq_encoded + body->iseq_size;) {
        int instruction = rb_vm_insn_addr2insn((const void *)*code);

        if (instruction == BIN(throw) && (code[1] & VM_THROW_STATE_MASK) == TAG_RETRY) return false;
        code += insn_len(instruction);
    }
    for (unsigned int i = 0; i < body->ci_size; i++) {
        const struct rb_callinfo *call = body->call_data[i].ci; /* NULL if it was optimized away */

        if (call && vm_ci_mid(call) == rb_intern("raise")) return true;
    }
    return false;
}

/* An ensure function of rb_ensure has no frame, so a tag stands for it. No Ruby object equals its name. */
static const VALUE clause_in_c_name;

struct clause_in_c {
    VALUE passing;
    size_t depth;
    VALUE flags;
};

/* Calls rb_ensure's ensure function, while `passing` is on its way out. */
void
rb_builtin_scheduler_unwind_through(VALUE (*function)(VALUE), VALUE argument, VALUE passing)
{
    rb_execution_context_t *ec = GET_EC();
    struct clause_in_c clause = {passing, vm_extent(ec).depth};
    enum ruby_tag_type state;

    EC_PUSH_TAG(ec);
    _tag.tag = (VALUE)&clause_in_c_name;
    _tag.retval = (VALUE)&clause;
    if ((state = EC_EXEC_TAG()) == TAG_NONE) function(argument);
    EC_POP_TAG();
    if (state != TAG_NONE) EC_JUMP_TAG(ec, state);
}

/* `passing` is an exception, the record of a jump, or a Fixnum for a kill. */
static struct vm_held
clause_unwinding(VALUE passing, size_t depth, VALUE *flags)
{
    return (struct vm_held){RB_TYPE_P(passing, T_OBJECT) ? passing : Qnil, depth, FIXNUM_P(passing) ? NULL : flags};
}

/* Looks at what lies beyond `outside`. */
enum vm_clause
rb_ec_task_clause(const rb_execution_context_t *ec, struct vm_extent outside, struct vm_held *held)
{
    const rb_control_frame_t *end = RUBY_VM_END_CONTROL_FRAME(ec);
    enum vm_clause clause = VM_CLAUSE_NONE;

    for (const rb_control_frame_t *frame = ec->cfp; frame < end - outside.depth; frame = RUBY_VM_PREVIOUS_CONTROL_FRAME(frame)) {
        if (!VM_FRAME_RUBYFRAME_P(frame) || !frame->iseq || !frame->pc) continue;

        enum rb_iseq_type type = ISEQ_BODY(frame->iseq)->type;
        VALUE passing = type == ISEQ_TYPE_ENSURE || type == ISEQ_TYPE_RESCUE ? frame->ep[VM_ENV_INDEX_LAST_LVAR] : Qnil;

        if (type == ISEQ_TYPE_ENSURE) {
            *held = clause_unwinding(passing, end - frame, (VALUE *)&frame->ep[VM_ENV_DATA_INDEX_FLAGS]);
            clause = VM_CLAUSE_UNWINDING;
        }
        if (clause == VM_CLAUSE_UNWINDING) continue;

        if (type == ISEQ_TYPE_RESCUE && (!RTEST(rb_obj_is_kind_of(passing, rb_eStandardError)) || clause_raises_again_p(frame->iseq))) {
            held->error = passing;
            clause = VM_CLAUSE_TIDYING;
        }
        if (clause_inline_ensure_p(frame)) clause = VM_CLAUSE_TIDYING;
    }

    for (const struct rb_vm_tag *tag = ec->tag; tag && tag != outside.tag; tag = tag->prev) {
        if (tag->tag != (VALUE)&clause_in_c_name) continue;

        struct clause_in_c *in_c = (struct clause_in_c *)tag->retval;
        if (clause != VM_CLAUSE_UNWINDING || in_c->depth <= held->depth) *held = clause_unwinding(in_c->passing, in_c->depth, &in_c->flags);
        clause = VM_CLAUSE_UNWINDING;
    }
    return clause;
}
