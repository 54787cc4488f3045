/* What the test programs share. Each includes the layer that it tests, and links no Ruby. */

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define MILLISECOND (1000L * 1000)

/* The seconds after which a test is taken to hang. */
#define TIME_LIMIT 30L

#define CHECK(condition) ((condition) ? (void)0 : rb_assert_failure(__FILE__, __LINE__, __func__, #condition))

/* Prints the name first, so that it is the last line if the test hangs or crashes. */
#define RUN(test) (puts(#test), fflush(stdout), alarm(TIME_LIMIT), with_fixture(test))

/* The layers' own assertions end here too. */
void
rb_assert_failure(const char *file, int line, const char *function, const char *condition)
{
    fprintf(stderr, "%s:%d: %s: failed: %s (errno %d)\n", file, line, function, condition, errno);
    _exit(EXIT_FAILURE);
}

static void
in_child(void (*function)(void *), void *data)
{
    pid_t child = fork();
    int status;

    CHECK(child >= 0);
    if (!child) {
        alarm(TIME_LIMIT);
        function(data);
        _exit(EXIT_SUCCESS);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void
ignore_signal(int signal)
{
}
