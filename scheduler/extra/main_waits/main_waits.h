#ifndef SCHEDULER_MAIN_WAITS_H
#define SCHEDULER_MAIN_WAITS_H
/* This extra offers no function. Another includes this header to rely on
 * its effect: that the main program parks in its waits, as any task does. */
#endif /* SCHEDULER_MAIN_WAITS_H */
