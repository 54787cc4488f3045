#ifndef TEST_NATIVE_SYS_EVENT_H
#define TEST_NATIVE_SYS_EVENT_H
/* The part of kqueue(2) that ../kqueue.c provides on Linux. */

#include <stdint.h>
#include <time.h>

struct kevent {
    uintptr_t ident;
    short filter;
    unsigned short flags;
    unsigned int fflags;
    int64_t data;
    void *udata;
};

#define EV_SET(event, ...) (*(event) = (struct kevent){__VA_ARGS__})

#define EVFILT_READ (-1)
#define EVFILT_WRITE (-2)

#define EV_ADD 0x1
#define EV_DELETE 0x2
#define EV_ONESHOT 0x10
#define EV_EOF 0x8000

int kqueue(void);
int kevent(int queue, const struct kevent *changes, int change_count, struct kevent *events, int room, const struct timespec *timeout);

/* Ruby's headers have been read by now, so this selects only the backend's code for macOS. */
#ifdef EMULATE_MACOS
# define __APPLE__ 1
# define F_GETPATH 50
#endif

#endif /* TEST_NATIVE_SYS_EVENT_H */
