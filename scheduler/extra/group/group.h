#ifndef SCHEDULER_GROUP_H
#define SCHEDULER_GROUP_H
/* Groups and cancellation.
 *
 * A group belongs to the task that opened it, its *owner*. Its *members* are the
 * tasks that run the blocks given to #schedule. With a limit, each holds a *place*.
 *
 *    OPEN --- a member fails ------------------> FAILED -----.
 *      |                                                     |  the block is over,
 *      |----- the block is left early, or -----> ABANDONED --+  and no member is left
 *      |      is suspended as its owner ends                 |
 *      '-----------------------------------------------------+--> ENDED
 *
 * Leaving OPEN cancels the members, and FAILED cancels the block too.
 *
 * A *guest* is a group whose block runs under another scheduler, and so on another thread
 * than its members. The main task of theirs owns it, and its block cannot be cancelled.
 *
 * To *cancel* is to raise Fiber::Group::Cancel in a *scope*: a whole task, or a
 * group's block. A task that ends by it has the value nil. cancel.c sees to it that:
 *
 * 1. It replaces nothing that is leaving the scope. While an exception, a kill or a
 *    throw is running ensure clauses, or a trap handler runs, it waits, for any time.
 *    If the scope goes on after that, it strikes at the next wait.
 * 2. It waits for up to a second for other clean-up: an ensure clause that was
 *    reached normally, a rescue clause that is likely to raise again, IO#close, or C
 *    code that has caught an exception. An error that it still holds then is printed.
 * 3. It is raised once, however often it is asked for. A scope that runs on for a
 *    second, not counting the time under rule 1, gets a warning and is cancelled
 *    again. After another second a task is killed; a block is only cancelled again.
 *
 * And end.c, that:
 *
 * 4. Fiber.group is left only when no member is.
 * 5. It is left as the block was, unless something at least as weighty comes while
 *    it waits. From the top: a kill; a signal, an exit or a deadlock; anything else.
 * 6. The first error of a member is raised in place of the block's value, of the
 *    block's cancellation, and of a StandardError that the block raises after that.
 * 7. Each error is raised, is a cause of what is raised, or is reported; just once.
 *    A signal or a Timeout that something else replaces is no error.
 * 8. Only a second signal, or a deadlock, cuts the members' clean-up short.
 */

#include "scheduler/extra/group/clause_vm.h"
#include "scheduler/extra/join/join.h"
#include "scheduler/extra/main_waits/main_waits.h"

struct cancel_scope {
    rb_execution_context_t *ec; /* the fiber that it is on; NULL once it is over */

    /* What was there when it began, and is not its own. */
    struct vm_extent outside; /* zeros for a whole task */
    VALUE outer_error;
    unsigned int outer_unwinding;
    bool outer_kill, outer_trap;

    bool overdue, warned;
    unsigned int sent;          /* how often `error` has been raised, or is pending */
    VALUE error;                /* false until it is cancelled; the rest is unused till then */
    struct task *task;          /* that was last seen inside it */
    struct ccan_list_node node; /* in that one's list, or among the suspended */
    VALUE awaited;              /* the last error that it has waited for under rule 1; nil for a jump */
    size_t awaited_depth;       /* of the clause that it was in then */
    unsigned int awaited_count; /* of errors and jumps */
    rb_hrtime_t grace, since;   /* the time that it has left, and since when that is running, or 0 */
};

/* A task, as cancel.c sees it. */
struct cancellee {
    struct ccan_list_head scopes; /* the cancelled ones that it is in */
    unsigned int unwinding;       /* the groups that it is leaving early */
};

enum group_state {
    GROUP_OPEN,
    GROUP_FAILED,
    GROUP_ABANDONED,
    GROUP_ENDED,
};

struct group {
    VALUE self;
    struct scheduler *scheduler;
    struct task *owner;         /* NULL once that or the group has ended */
    struct ccan_list_node node; /* in the owner's list */
    enum group_state state;
    struct cancel_scope block;
    bool guest;
    bool dropped;  /* its block is suspended, and the scheduler is closing */
    bool cut_short; /* its owner ended while its block was suspended, and it had members or an error */

    VALUE failed_fiber; /* whose error has yet to be raised or reported, or false */
    VALUE known_errors; /* an identity Hash of those that are taken care of, or false */

    struct ccan_list_head members;
    size_t member_count, background_count;
    bool all_cancelled;
    struct ccan_list_head draining; /* of struct waiter */

    size_t limit;
    size_t places;         /* that are held, or promised to a task that is about to start */
    size_t stalled_places; /* whose members are waiting for a place, or for other members */
    struct ccan_list_head applicants; /* of struct waiter */
};

/* What any task has. The main one is never a member. */
struct group_task {
    struct ccan_list_head groups; /* that it owns */
    struct cancellee cancellee;
    struct cancel_scope scope;
    struct group *group; /* of which it is a member, or NULL */
    struct ccan_list_node node;
    unsigned int place_waits; /* how many of it and its descendants wait for a place in `group` */
    bool background;
    bool dispensable;         /* see background.c */
};

/* What a scheduler has. */
struct group_layer {
    struct ccan_list_head suspended; /* cancelled scopes that no task is in */
    size_t cancel_count;             /* of all cancelled scopes */
    bool temporary;                  /* Fiber.group installed it, and the last to end closes it */
    size_t dispensable_count;
    bool all_dismissed;
};

static struct attachment group_attachment;

static inline void group_set_host(struct scheduler *(*host)(void));

static inline struct group_layer *
groups_of(const struct scheduler *s)
{
    return scheduler_state(s, &group_attachment);
}

static inline struct group_task *
group_task_of(const struct task *task)
{
    return task_state(task, &group_attachment);
}

static inline struct task *
task_of_member(const struct group_task *state)
{
    return state_task(state, &group_attachment);
}

#endif /* SCHEDULER_GROUP_H */
