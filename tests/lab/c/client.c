/* A client of corosync's libraries that prints all that they tell it, so that two daemons can be compared.
 *
 *   client calls     make each call, rightly and wrongly, and print the results
 *   client follow    print every callback; obey "join", "leave" and "send TEXT" on standard input
 */
#define _GNU_SOURCE
#include <corosync/cfg.h>
#include <corosync/cmap.h>
#include <corosync/cpg.h>
#include <corosync/quorum.h>
#include <corosync/votequorum.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#define SHOW(call) printf("%s: %s\n", #call, cs_strerror(call))
#define MUST(call) do { cs_error_t r; while ((r = (call)) == CS_ERR_TRY_AGAIN) usleep(10000); \
                        if (r != CS_OK) { printf("failed: %s: %s\n", #call, cs_strerror(r)); exit(1); } } while (0)

static cpg_handle_t cpg;
static quorum_handle_t quorum;
static votequorum_handle_t votes;
static cmap_handle_t cmap;
static corosync_cfg_handle_t cfg;
static struct cpg_name group = {4, "test"}, other = {5, "other"};

/* Within two of its lists, corosync's order is an accident of history. Their entries begin with the node's id. */
static int by_id(const void *a, const void *b) { return *(const uint32_t *)a - *(const uint32_t *)b; }

static void print_ids(const char *label, const uint32_t *ids, size_t count) {
    printf(" %s=", label);
    for (size_t i = 0; i < count; i++) printf("%u,", ids[i]);
}

static void print_addresses(const char *label, const struct cpg_address *list, size_t count, int with_reasons) {
    printf(" %s=", label);
    for (size_t i = 0; i < count; i++) {
        printf("%u/pid%u", list[i].nodeid, list[i].pid);
        if (with_reasons) printf("/reason%u", list[i].reason);
        printf(",");
    }
}

static void on_message(cpg_handle_t h, const struct cpg_name *name, uint32_t node, uint32_t pid, void *data, size_t size) {
    printf("cpg message %.*s from=%u/pid%u size=%zu aligned=%d %.*s\n", name->length, name->value, node, pid, size,
           (uintptr_t)data % 8 == 0, size < 20 ? (int)size : 20, (char *)data);
    memset(data, 0, size);
}

static void on_group(cpg_handle_t h, const struct cpg_name *name, const struct cpg_address *members, size_t member_count,
                     const struct cpg_address *left, size_t left_count, const struct cpg_address *joined, size_t joined_count) {
    qsort((void *)joined, joined_count, sizeof *joined, by_id);
    printf("cpg change %.*s", name->length, name->value);
    print_addresses("members", members, member_count, 0);
    print_addresses("left", left, left_count, 1);
    print_addresses("joined", joined, joined_count, 1);
    printf("\n");
}

static void on_ring(cpg_handle_t h, struct cpg_ring_id ring, uint32_t count, const uint32_t *members) {
    printf("cpg totem ring=%u.%" PRIu64, ring.nodeid, ring.seq);
    print_ids("members", members, count);
    printf("\n");
}

static void on_quorum(quorum_handle_t h, uint32_t quorate, struct quorum_ring_id ring, uint32_t count, const uint32_t *members) {
    printf("quorum quorate=%u ring=%u.%" PRIu64, quorate, ring.nodeid, ring.seq);
    print_ids("members", members, count);
    printf("\n");
}

static void on_nodes(quorum_handle_t h, struct quorum_ring_id ring, uint32_t count, const uint32_t *members,
                     uint32_t joined_count, const uint32_t *joined, uint32_t left_count, const uint32_t *left) {
    printf("quorum nodes ring=%u.%" PRIu64, ring.nodeid, ring.seq);
    print_ids("members", members, count);
    print_ids("joined", joined, joined_count);
    print_ids("left", left, left_count);
    printf("\n");
}

static void on_votes(votequorum_handle_t h, uint64_t context, uint32_t quorate, uint32_t count, votequorum_node_t *nodes) {
    qsort(nodes, count, sizeof *nodes, by_id);
    printf("votequorum quorate=%u context=%" PRIu64 " states=", quorate, context);
    for (uint32_t i = 0; i < count; i++) printf("%u:%u,", nodes[i].nodeid, nodes[i].state);
    printf("\n");
}

static void on_voters(votequorum_handle_t h, uint64_t context, votequorum_ring_id_t ring, uint32_t count, uint32_t *members) {
    printf("votequorum nodes ring=%u.%" PRIu64, ring.nodeid, ring.seq);
    print_ids("members", members, count);
    printf("\n");
}

static void on_expected(votequorum_handle_t h, uint64_t context, uint32_t expected) {
    printf("votequorum expected=%u\n", expected);
}

static void on_key(cmap_handle_t h, cmap_track_handle_t track, int32_t event, const char *key, struct cmap_notify_value new,
                   struct cmap_notify_value old, void *label) {
    printf("cmap %s event=%d %s new=%d/%zu/%u old=%d/%zu\n", (char *)label, event, key, new.type, new.len,
           new.type == CMAP_VALUETYPE_UINT32 ? *(const uint32_t *)new.data : 0, old.type, old.len);
}

static void on_shutdown(corosync_cfg_handle_t h, corosync_cfg_shutdown_flags_t flags) {
    printf("cfg shutdown flags=%d\n", flags);
    MUST(corosync_cfg_replyto_shutdown(h, COROSYNC_CFG_SHUTDOWN_FLAG_NO));
}

static void connect_all(void) {
    cpg_model_v1_data_t cpg_model = {CPG_MODEL_V1, on_message, on_group, on_ring, CPG_MODEL_V1_DELIVER_INITIAL_TOTEM_CONF};
    quorum_model_v1_data_t quorum_model = {QUORUM_MODEL_V1, on_quorum, on_nodes};
    uint32_t type;
    MUST(cpg_model_initialize(&cpg, CPG_MODEL_V1, (void *)&cpg_model, &group));
    MUST(quorum_model_initialize(&quorum, QUORUM_MODEL_V1, (void *)&quorum_model, &type, &group));
    MUST(type == QUORUM_SET ? CS_OK : CS_ERR_INIT);
    MUST(votequorum_initialize(&votes, &(votequorum_callbacks_t){on_votes, on_expected, on_voters}));
    MUST(cmap_initialize(&cmap));
    MUST(corosync_cfg_initialize(&cfg, &(corosync_cfg_callbacks_t){on_shutdown}));
}

static void finalize_all(void) {
    MUST(cpg_finalize(cpg));
    MUST(quorum_finalize(quorum));
    MUST(votequorum_finalize(votes));
    MUST(cmap_finalize(cmap));
    MUST(corosync_cfg_finalize(cfg));
}

static void send_text(char *text) {
    struct iovec parts[] = {{text, 1}, {text + 1, strlen(text) - 1}};
    MUST(cpg_mcast_joined(cpg, CPG_TYPE_AGREED, parts, 2));
}

/* Poll looks at the descriptors in turn, so the one whose events must come first is looked at last. */
static int follow(void) {
    enum { INPUT, CFG, VOTES, QUORUM, CPG, SOURCES };
    struct pollfd fds[SOURCES];
    char line[100];
    for (int i = 0; i < SOURCES; i++) fds[i] = (struct pollfd){.fd = STDIN_FILENO, .events = POLLIN};
    MUST(corosync_cfg_fd_get(cfg, &fds[CFG].fd));
    MUST(votequorum_fd_get(votes, &fds[VOTES].fd));
    MUST(quorum_fd_get(quorum, &fds[QUORUM].fd));
    MUST(cpg_fd_get(cpg, &fds[CPG].fd));
    MUST(corosync_cfg_trackstart(cfg, 0));
    MUST(votequorum_trackstart(votes, 7, CS_TRACK_CHANGES));
    MUST(quorum_trackstart(quorum, CS_TRACK_CHANGES));
    setvbuf(stdin, NULL, _IONBF, 0);
    while (poll(fds, SOURCES, -1) > 0) {
        if (fds[CPG].revents) MUST(cpg_dispatch(cpg, CS_DISPATCH_ONE));
        else if (fds[QUORUM].revents) MUST(quorum_dispatch(quorum, CS_DISPATCH_ONE));
        else if (fds[VOTES].revents) MUST(votequorum_dispatch(votes, CS_DISPATCH_ONE));
        else if (fds[CFG].revents) MUST(corosync_cfg_dispatch(cfg, CS_DISPATCH_ONE));
        else if (!fgets(line, sizeof line, stdin)) break;
        else if (!strcmp(line, "join\n")) MUST(cpg_join(cpg, &group));
        else if (!strcmp(line, "leave\n")) MUST(cpg_leave(cpg, &group));
        else send_text(strtok(line + strlen("send "), "\n"));
    }
    finalize_all();
    return 0;
}

static void describe_fd(int fd) {
    struct ucred peer = {.uid = 1};
    getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    printf("fd: uid=%u readable=%d\n", peer.uid, poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 200));
}

static void print_groups(cpg_iteration_type_t type, struct cpg_name *name) {
    cpg_iteration_handle_t iterator;
    struct cpg_iteration_description_t entry;
    MUST(cpg_iteration_initialize(cpg, type, name, &iterator));
    while (cpg_iteration_next(iterator, &entry) == CS_OK)
        printf("iteration %d: %.*s %u/pid%u\n", type, entry.group.length, entry.group.value, entry.nodeid, entry.pid);
    SHOW(cpg_iteration_finalize(iterator));
    SHOW(cpg_iteration_next(iterator, &entry));
}

static void cpg_calls(void) {
    struct cpg_address members[CPG_MEMBERS_MAX];
    struct iovec large = {memset(malloc(200000), 'x', 200000), 200000};
    cpg_handle_t second;
    cpg_flow_control_state_t flow;
    unsigned node;
    int fd, count = CPG_MEMBERS_MAX;
    void *pointer;
    SHOW(cpg_context_get(cpg, &pointer));
    SHOW(cpg_local_get(cpg, &node));
    SHOW(cpg_flow_control_state_get(cpg, &flow));
    printf("context=%d node=%u flow=%d\n", pointer == &group, node, flow);
    SHOW(cpg_fd_get(cpg, &fd));
    describe_fd(fd);
    SHOW(cpg_dispatch(cpg, CS_DISPATCH_ONE_NONBLOCKING));
    SHOW(cpg_dispatch(cpg, CS_DISPATCH_ALL));
    SHOW(cpg_leave(cpg, &group));
    SHOW(cpg_join(cpg, &(struct cpg_name){.length = 129}));
    SHOW(cpg_join(cpg, &group));
    SHOW(cpg_join(cpg, &other));
    SHOW(cpg_mcast_joined(cpg, CPG_TYPE_AGREED, &large, 1));
    send_text("odd");
    MUST(cpg_zcb_alloc(cpg, 6, &pointer));
    SHOW(cpg_zcb_mcast_joined(cpg, CPG_TYPE_FIFO, memcpy(pointer, "shared", 6), 6));
    SHOW(cpg_zcb_free(cpg, pointer));
    for (int i = 0; i < 5; i++) {
        describe_fd(fd);
        SHOW(cpg_dispatch(cpg, CS_DISPATCH_ONE));
    }
    describe_fd(fd);
    MUST(cpg_initialize(&second, NULL));
    SHOW(cpg_join(second, &group));
    SHOW(cpg_join(second, &other));
    SHOW(cpg_dispatch(second, CS_DISPATCH_ONE));
    SHOW(cpg_membership_get(cpg, &group, members, &count));
    print_addresses("membership", members, count, 1);
    print_groups(CPG_ITERATION_NAME_ONLY, NULL);
    print_groups(CPG_ITERATION_ONE_GROUP, &other);
    print_groups(CPG_ITERATION_ALL, NULL);
    SHOW(cpg_finalize(second));
    SHOW(cpg_finalize(second));
    SHOW(cpg_leave(cpg, &group));
    usleep(300000);
    SHOW(cpg_dispatch(cpg, CS_DISPATCH_ALL));
    free(large.iov_base);
}

static void quorum_calls(void) {
    struct votequorum_info info;
    const void *context;
    int fd, quorate;
    SHOW(quorum_context_get(quorum, &context));
    SHOW(quorum_getquorate(quorum, &quorate));
    printf("context=%d quorate=%d\n", context == &group, quorate);
    SHOW(quorum_getquorate(0, &quorate));
    SHOW(quorum_fd_get(quorum, &fd));
    describe_fd(fd);
    SHOW(quorum_trackstop(quorum));
    SHOW(quorum_trackstart(quorum, CS_TRACK_CURRENT));
    describe_fd(fd);
    SHOW(quorum_dispatch(quorum, CS_DISPATCH_ALL));
    describe_fd(fd);
    SHOW(quorum_trackstart(quorum, CS_TRACK_CHANGES_ONLY));
    SHOW(quorum_trackstart(quorum, CS_TRACK_CHANGES_ONLY));
    SHOW(quorum_dispatch(quorum, CS_DISPATCH_ONE_NONBLOCKING));
    SHOW(quorum_dispatch(quorum, 9));
    SHOW(quorum_trackstop(quorum));
    SHOW(votequorum_getinfo(votes, 0, &info));
    printf("info: %u %u %u %u %u %u %u %u\n", info.node_id, info.node_state, info.node_votes, info.node_expected_votes,
           info.highest_expected, info.total_votes, info.quorum, info.flags);
    SHOW(votequorum_getinfo(votes, 9, &info));
    SHOW(votequorum_setvotes(votes, 9, 1));
    SHOW(votequorum_trackstop(votes));
    SHOW(votequorum_trackstart(votes, 7, CS_TRACK_CHANGES));
    SHOW(votequorum_setexpected(votes, 4));
    for (int i = 0; i < 3; i++) SHOW(votequorum_dispatch(votes, CS_DISPATCH_ONE));
    SHOW(votequorum_trackstop(votes));
}

static void cmap_calls(void) {
    cmap_track_handle_t all, one;
    cmap_iter_handle_t iterator;
    cmap_value_types_t type;
    char key[CMAP_KEYNAME_MAXLEN + 1], *text;
    size_t length;
    uint32_t number;
    double real;
    int fd;
    SHOW(cmap_fd_get(cmap, &fd));
    SHOW(cmap_set_string(cmap, "test.early", "words"));
    SHOW(cmap_track_add(cmap, "test.", CMAP_TRACK_ADD | CMAP_TRACK_DELETE | CMAP_TRACK_PREFIX, on_key, "all", &all));
    SHOW(cmap_track_add(cmap, "test.n", CMAP_TRACK_MODIFY, on_key, "one", &one));
    SHOW(cmap_track_add(cmap, "test.n", CMAP_TRACK_MODIFY, NULL, NULL, &one));
    describe_fd(fd);
    SHOW(cmap_set_uint32(cmap, "test.n", 5));
    SHOW(cmap_set_uint32(cmap, "test.n", 5));
    SHOW(cmap_inc(cmap, "test.n"));
    SHOW(cmap_set_double(cmap, "test.real", 1.5));
    SHOW(cmap_set(cmap, "test.bytes", "a\0b", 3, CMAP_VALUETYPE_BINARY));
    SHOW(cmap_set(cmap, "test.short", "a", 1, CMAP_VALUETYPE_UINT32));
    SHOW(cmap_set_uint8(cmap, "no spaces", 1));
    SHOW(cmap_set_uint32(cmap, "nodelist.node.0.nodeid", 9));
    SHOW(cmap_dec(cmap, "test.real"));
    SHOW(cmap_dec(cmap, "test.none"));
    SHOW(cmap_get_uint32(cmap, "test.real", &number));
    SHOW(cmap_get_uint32(cmap, "test.none", &number));
    SHOW(cmap_get_uint32(cmap, "test.n", &number));
    SHOW(cmap_get_double(cmap, "test.real", &real));
    SHOW(cmap_get_string(cmap, "test.early", &text));
    SHOW(cmap_get(cmap, "test.early", NULL, &length, &type));
    printf("%u %g %s %zu %d\n", number, real, text, length, type);
    free(text);
    SHOW(cmap_get(cmap, "test.early", key, &(size_t){5}, NULL));
    MUST(cmap_iter_init(cmap, "test.", &iterator));
    while (cmap_iter_next(cmap, iterator, key, &length, &type) == CS_OK) printf("%s %zu %d\n", key, length, type);
    SHOW(cmap_iter_finalize(cmap, iterator));
    SHOW(cmap_delete(cmap, "test.n"));
    SHOW(cmap_delete(cmap, "test.n"));
    usleep(300000);
    SHOW(cmap_dispatch(cmap, CS_DISPATCH_ALL));
    SHOW(cmap_track_delete(cmap, all));
    SHOW(cmap_delete(cmap, "test.real"));
    describe_fd(fd);
}

static void cfg_calls(void) {
    struct corosync_cfg_node_status_v1 status;
    corosync_cfg_node_address_t addresses[CFG_MAX_LINKS];
    char **names, **statuses;
    unsigned links;
    int count;
    SHOW(corosync_cfg_get_node_addrs(cfg, 2, CFG_MAX_LINKS, &count, addresses));
    printf("addresses: %d %x\n", count, ((struct sockaddr_in *)addresses[0].address)->sin_addr.s_addr);
    SHOW(corosync_cfg_get_node_addrs(cfg, 9, CFG_MAX_LINKS, &count, addresses));
    SHOW(corosync_cfg_node_status_get(cfg, 2, CFG_NODE_STATUS_V1, &status));
    printf("status: %u %d %s %s\n", status.nodeid, status.reachable, status.link_status[0].src_ipaddr,
           status.link_status[0].dst_ipaddr);
    MUST(corosync_cfg_ring_status_get(cfg, &names, &statuses, &links));
    for (unsigned i = 0; i < links; i++) {
        printf("link %u: %s %s\n", i, names[i], statuses[i]);
        free(names[i]);
        free(statuses[i]);
    }
    free(names);
    free(statuses);
    SHOW(corosync_cfg_kill_node(cfg, 9, "there is no such node"));
    SHOW(corosync_cfg_reopen_log_files(cfg));
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    connect_all();
    if (argc == 2 && !strcmp(argv[1], "follow")) return follow();
    alarm(30); /* Show how far it came, if a callback never does. */
    cpg_calls();
    quorum_calls();
    cmap_calls();
    cfg_calls();
    finalize_all();
    return 0;
}
