/* Usage: refuse linux-5.4 | seccomp COMMAND...
 * Runs COMMAND with the system calls refused that such a system lacks (seccomp(2)). */

#define _GNU_SOURCE
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#define LAST_CALL_OF_5_4 SYS_clone3
#define LAST_ADVICE_OF_5_4 MADV_PAGEOUT

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define FAIL(error) BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | (error))
#define ALLOW BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)
#define REFUSE_IF(test, value, error) BPF_JUMP(BPF_JMP | (test) | BPF_K, value, 0, 1), FAIL(error)
#define REFUSE(call, error) REFUSE_IF(BPF_JEQ, call, error)

/* Reads the argument's low half, on a little-endian machine. */
#define REFUSE_ARGUMENT(call, index, test, value, error) \
    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 4), LOAD(args[index]), REFUSE_IF(test, value, error), ALLOW

/* A filter cannot tell a pipe from a disk, so RWF_NOWAIT fails on both. */
static struct sock_filter old_kernel[] = {
    LOAD(nr),
    REFUSE_IF(BPF_JGT, LAST_CALL_OF_5_4, ENOSYS),
    REFUSE_ARGUMENT(SYS_madvise, 2, BPF_JGT, LAST_ADVICE_OF_5_4, EINVAL),
    REFUSE_ARGUMENT(SYS_preadv2, 5, BPF_JSET, RWF_NOWAIT, EOPNOTSUPP),
    REFUSE_ARGUMENT(SYS_pwritev2, 5, BPF_JSET, RWF_NOWAIT, EOPNOTSUPP),
    ALLOW,
};

/* A profile answers EPERM to the calls that it does not list. */
static struct sock_filter container[] = {
    LOAD(nr),
    /* glibc does without these two only after ENOSYS. */
    REFUSE(SYS_clone3, ENOSYS),
    REFUSE(SYS_faccessat2, ENOSYS),
    REFUSE_IF(BPF_JGE, SYS_pidfd_send_signal, EPERM),
    REFUSE(SYS_preadv2, EPERM),
    REFUSE(SYS_pwritev2, EPERM),
    REFUSE(SYS_copy_file_range, EPERM),
    REFUSE_ARGUMENT(SYS_madvise, 2, BPF_JGT, LAST_ADVICE_OF_5_4, EPERM),
    ALLOW,
};

static void
expect(const char *call, long result, int error)
{
    if (result < 0 && errno == error) return;
    (void)fprintf(stderr, "refuse: %s does not fail with \"%s\"\n", call, strerror(error));
    exit(1);
}

int
main(int argc, char **argv)
{
    if (argc < 3 || (strcmp(argv[1], "linux-5.4") != 0 && strcmp(argv[1], "seccomp") != 0)) {
        (void)fputs("Usage: refuse linux-5.4 | seccomp COMMAND...\n", stderr);
        return 2;
    }

    int old = strcmp(argv[1], "linux-5.4") == 0;
    struct sock_fprog program = {
        .len = (old ? sizeof(old_kernel) : sizeof(container)) / sizeof(struct sock_filter),
        .filter = old ? old_kernel : container,
    };

    if (prctl(PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L) || prctl(PR_SET_SECCOMP, (long)SECCOMP_MODE_FILTER, &program)) {
        perror("refuse: seccomp");
        return 1;
    }

    /* Unfiltered, these would succeed or fail in another way. */
    expect("epoll_pwait2", syscall(SYS_epoll_pwait2, -1, NULL, 0, NULL, NULL, 0), old ? ENOSYS : EPERM);
    expect("preadv2", preadv2(-1, NULL, 0, -1, RWF_NOWAIT), old ? EOPNOTSUPP : EPERM);
    expect("pwritev2", pwritev2(-1, NULL, 0, -1, RWF_NOWAIT), old ? EOPNOTSUPP : EPERM);
    expect("madvise", madvise(NULL, 0, 102 /* MADV_GUARD_INSTALL */), old ? EINVAL : EPERM);

    execvp(argv[2], argv + 2);
    perror(argv[2]);
    return 127;
}
