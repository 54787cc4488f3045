/* Usage: echo echo_unix|echo_tcp SECONDS
 * The kernel's limit for the echo workloads: the same 50 pairs and 64 bytes in
 * a bare epoll loop, which never makes a call that fails. */

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <time.h>
#include <unistd.h>

enum { PAIRS = 50, MESSAGE_SIZE = 64 };

static int
checked(long result, const char *call)
{
    if (result < 0) {
        perror(call);
        exit(EXIT_FAILURE);
    }
    return (int)result;
}

#define CHECK(call) checked(call, #call)

static double
now(void)
{
    struct timespec time;

    CHECK(clock_gettime(CLOCK_MONOTONIC, &time));
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void
tcp_pair(int pair[2])
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof(address);
    int server = CHECK(socket(AF_INET, SOCK_STREAM, 0)), on = 1;

    CHECK(bind(server, (struct sockaddr *)&address, size));
    CHECK(listen(server, 1));
    CHECK(getsockname(server, (struct sockaddr *)&address, &size));
    pair[0] = CHECK(socket(AF_INET, SOCK_STREAM, 0));
    CHECK(connect(pair[0], (struct sockaddr *)&address, size));
    pair[1] = CHECK(accept(server, NULL, NULL));
    for (int side = 0; side < 2; side++) CHECK(setsockopt(pair[side], IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)));
    close(server);
}

int
main(int argc, char **argv)
{
    if (argc != 3) return EXIT_FAILURE;

    char message[MESSAGE_SIZE] = {0};
    struct epoll_event events[PAIRS * 2];
    int queue = CHECK(epoll_create1(0));

    for (int i = 0; i < PAIRS; i++) {
        int pair[2];

        if (strcmp(argv[1], "echo_tcp") == 0) {
            tcp_pair(pair);
        }
        else {
            CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
        }
        for (int side = 0; side < 2; side++) {
            struct epoll_event event = {.events = EPOLLIN | EPOLLET, .data.fd = pair[side]};

            CHECK(epoll_ctl(queue, EPOLL_CTL_ADD, pair[side], &event));
        }
        CHECK(send(pair[0], message, sizeof(message), 0));
    }

    long messages = 0;
    double start = now(), seconds = strtod(argv[2], NULL);
    while (now() - start < seconds) {
        int count = CHECK(epoll_wait(queue, events, PAIRS * 2, -1));

        for (int i = 0; i < count; i++) {
            if (CHECK(recv(events[i].data.fd, message, sizeof(message), 0)) != MESSAGE_SIZE) return EXIT_FAILURE;
            CHECK(send(events[i].data.fd, message, sizeof(message), 0));
        }
        messages += count;
    }
    printf("%f\n", (double)messages / 2 / (now() - start));
    return EXIT_SUCCESS;
}
