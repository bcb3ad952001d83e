/* The least that a round trip to the representative can cost: a lone group message's path, with no work on it.
 *
 *   echo                        be the representative
 *   echo ADDRESS COUNT GAP      be a client and its daemon; print the median time of COUNT messages, GAP us apart
 */
#include <arpa/inet.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { PORT = 7777, SIZE = 100 };

static char message[SIZE];

static double now_us(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1e6 + t.tv_nsec / 1e3;
}

static int by_value(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

static void take_daemon_priority(void) { sched_setscheduler(0, SCHED_RR, &(struct sched_param){.sched_priority = 1}); }

static int represent(int udp, struct sockaddr_in peer) {
    socklen_t length = sizeof peer;
    if (bind(udp, (void *)&peer, length)) return 1;
    take_daemon_priority();
    while (recvfrom(udp, message, SIZE, 0, (void *)&peer, &length) > 0) sendto(udp, message, SIZE, 0, (void *)&peer, length);
    return 1;
}

static int pass_on(int client, int udp) {
    take_daemon_priority();
    while (read(client, message, SIZE) > 0)
        if (write(udp, message, SIZE) < 0 || read(udp, message, SIZE) < 0 || write(client, message, SIZE) < 0) return 1;
    return 0;
}

int main(int argc, char **argv) {
    int udp = socket(AF_INET, SOCK_DGRAM, 0), ends[2];
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(PORT)};
    if (argc == 1) return represent(udp, address);
    if (argc != 4 || !inet_aton(argv[1], &address.sin_addr)) return 2;
    if (connect(udp, (void *)&address, sizeof address) || socketpair(AF_UNIX, SOCK_STREAM, 0, ends)) return 1;
    int is_client = fork() != 0, count = atoi(argv[2]);
    close(ends[is_client]);
    if (!is_client) return pass_on(ends[1], udp);
    double times[count];
    for (int i = 0; i < count; i++) {
        usleep(atoi(argv[3]));
        double start = now_us();
        if (write(ends[0], message, SIZE) < 0 || read(ends[0], message, SIZE) <= 0) return 1;
        times[i] = now_us() - start;
    }
    qsort(times, count, sizeof *times, by_value);
    printf("%.1f\n", times[count / 2]);
    return 0;
}
