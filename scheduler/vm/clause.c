/* Whether a fiber is in the middle of cleaning up, as its frames show. */

#include "internal/compile.h"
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
        if (vm_ci_mid(body->call_data[i].ci) == rb_intern("raise")) return true;
    }
    return false;
}

/* Looks at all frames but the first `depth`. Sets `*error` to what the outermost clause holds, if anything. */
enum vm_clause
rb_ec_task_clause(const rb_execution_context_t *ec, size_t depth, VALUE *error)
{
    enum vm_clause clause = VM_CLAUSE_NONE;

    for (const rb_control_frame_t *frame = ec->cfp; frame < RUBY_VM_END_CONTROL_FRAME(ec) - depth; frame = RUBY_VM_PREVIOUS_CONTROL_FRAME(frame)) {
        if (!VM_FRAME_RUBYFRAME_P(frame) || !frame->iseq || !frame->pc) continue;

        enum rb_iseq_type type = ISEQ_BODY(frame->iseq)->type;
        VALUE held = type == ISEQ_TYPE_ENSURE || type == ISEQ_TYPE_RESCUE ? frame->ep[VM_ENV_INDEX_LAST_LVAR] : Qnil;

        if (type == ISEQ_TYPE_ENSURE) {
            *error = RB_TYPE_P(held, T_OBJECT) ? held : Qnil;
            clause = VM_CLAUSE_UNWINDING;
        }
        if (clause == VM_CLAUSE_UNWINDING) continue;

        if (type == ISEQ_TYPE_RESCUE && (!RTEST(rb_obj_is_kind_of(held, rb_eStandardError)) || clause_raises_again_p(frame->iseq))) {
            *error = held;
            clause = VM_CLAUSE_TIDYING;
        }
        if (clause_inline_ensure_p(frame)) clause = VM_CLAUSE_TIDYING;
    }
    return clause;
}
