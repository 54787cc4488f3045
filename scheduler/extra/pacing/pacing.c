/* Making minor GCs rarer when there are many tasks.
 *
 * Ruby leaves free slots in proportion to the number of objects. But each minor
 * GC scans every fiber's stacks, and marks every IO, neither of which has a write
 * barrier. So the heap may grow in proportion to that work, which makes the GCs
 * rarer. It grows only if the program allocates that much.
 */

#define BYTES_PER_TASK 4096 /* about as much as is scanned */
#define BYTES_PER_WATCH 512

size_t
rb_builtin_scheduler_wanted_bytes(void)
{
    const rb_thread_t *th;
    size_t bytes = 0;

    VM_EACH_THREAD(th) {
        const struct scheduler *s = vm_scheduler(th);

        if (s) bytes += live_task_count(s) * BYTES_PER_TASK + scheduler_counts(s).watches * BYTES_PER_WATCH;
    }
    return bytes;
}
