/* A cache over the program's own protection domain, with an RDMA write through its keys.
 *
 *   cc own_domain.c $(pkg-config --cflags --libs pindown libibverbs)
 *   ./a.out [GID_INDEX]
 */
#include <infiniband/verbs.h>
#include <pindown.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(holds)                                                           \
    do {                                                                       \
        if (!(holds)) {                                                        \
            fprintf(stderr, "failed: %s\n%s\n", #holds, pindown_last_error()); \
            exit(1);                                                           \
        }                                                                      \
    } while (0)

enum { LENGTH = 1 << 20, PORT = 1 };

/* Queue pairs are the program's own business. This one is connected to itself. */
static struct ibv_qp *loopback(struct ibv_pd *pd, struct ibv_cq *cq, int gid_index)
{
    struct ibv_qp_init_attr wanted = {
        .send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    struct ibv_qp *qp = ibv_create_qp(pd, &wanted);
    struct ibv_port_attr port;
    CHECK(qp && !ibv_query_port(pd->context, PORT, &port));
    struct ibv_qp_attr to = {
        .port_num = PORT, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE, .path_mtu = port.active_mtu,
        .dest_qp_num = qp->qp_num, .timeout = 18, .retry_cnt = 7,
        .ah_attr = {.grh = {.sgid_index = gid_index, .hop_limit = 1},
                    .dlid = port.lid, .is_global = 1, .port_num = PORT}};
    CHECK(!ibv_query_gid(pd->context, PORT, gid_index, &to.ah_attr.grh.dgid));
    const int masks[] = {
        IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
            IBV_QP_MIN_RNR_TIMER,
        IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC};
    for (to.qp_state = IBV_QPS_INIT; to.qp_state <= IBV_QPS_RTS; to.qp_state++)
        CHECK(!ibv_modify_qp(qp, &to, IBV_QP_STATE | masks[to.qp_state - IBV_QPS_INIT]));
    return qp;
}

static void copy(pindown *cache, struct ibv_qp *qp, char *to, char *from)
{
    pindown_lease source, target;
    CHECK(!pindown_pin(cache, from, LENGTH, 0, &source));
    CHECK(!pindown_pin(cache, to, LENGTH, PINDOWN_REMOTE_WRITE, &target));

    struct ibv_sge piece = {(uintptr_t)from, LENGTH, source.keys.lkey};
    struct ibv_send_wr *refused, request = {
        .sg_list = &piece, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
        .send_flags = IBV_SEND_SIGNALED, .wr.rdma = {(uintptr_t)to, target.keys.rkey}};
    struct ibv_wc done = {.status = IBV_WC_GENERAL_ERR};
    CHECK(!ibv_post_send(qp, &request, &refused));
    while (ibv_poll_cq(qp->send_cq, 1, &done) == 0) {
    }
    CHECK(done.status == IBV_WC_SUCCESS);

    pindown_unpin(cache, &source);
    pindown_unpin(cache, &target);
}

int main(int argc, char **argv)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && devices[0]);
    struct ibv_context *device = ibv_open_device(devices[0]);
    CHECK(device);
    struct ibv_pd *pd = ibv_alloc_pd(device);
    pindown *cache;
    CHECK(!pindown_open_verbs(NULL, pd, &cache));
    struct ibv_qp *qp =
        loopback(pd, ibv_create_cq(device, 1, NULL, NULL, 0), argc > 1 ? atoi(argv[1]) : 0);

    /* The buffers are freed and allocated again, and no stale key is used. */
    for (int round = 0; round < 3; round++) {
        char *from = malloc(LENGTH), *to = malloc(LENGTH);
        CHECK(from && to);
        for (int message = 1; message <= 3; message++) {
            memset(from, 10 * round + message, LENGTH);
            copy(cache, qp, to, from);
            CHECK(!memcmp(to, from, LENGTH));
        }
        free(from);
        free(to);
    }

    struct ibv_pd *adopted;
    CHECK(!pindown_protection_domain(cache, 0, &adopted) && adopted == pd);
    pindown_statistics seen;
    CHECK(!pindown_get_statistics(cache, 0, &seen, sizeof seen) && seen.hits >= 12);
    printf("every byte arrived, with %d hits and %d misses under %s\n", (int)seen.hits,
           (int)seen.misses, seen.monitor);
    CHECK(!pindown_close(cache) && !ibv_destroy_qp(qp) && !ibv_dealloc_pd(pd));
    return 0;
}
