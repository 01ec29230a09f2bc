/* A reliable connection, set up over a TCP socket. connection.h describes each function. */
#include "connection.h"

#include <arpa/inet.h>
#include <endian.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { PORT = 1 };

void tell(struct connection *peer, uint64_t number)
{
    number = htobe64(number);
    CHECK(send(peer->socket, &number, sizeof number, MSG_NOSIGNAL) == sizeof number);
}

uint64_t hear(struct connection *peer)
{
    uint64_t number;
    CHECK(recv(peer->socket, &number, sizeof number, MSG_WAITALL) == sizeof number);
    return be64toh(number);
}

static int open_socket(enum side side, const char *host, int port)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port)};
    CHECK(inet_pton(AF_INET, host, &address.sin_addr) == 1);
    int own = socket(AF_INET, SOCK_STREAM, 0), yes = 1;
    CHECK(own >= 0);
    if (side == SENDER) {
        CHECK(!connect(own, (struct sockaddr *)&address, sizeof address));
        return own;
    }
    CHECK(!setsockopt(own, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes));
    CHECK(!bind(own, (struct sockaddr *)&address, sizeof address) && !listen(own, 1));
    puts("waiting for the sender");
    fflush(stdout);
    int accepted = accept(own, NULL, NULL);
    CHECK(accepted >= 0 && !close(own));
    return accepted;
}

static struct ibv_context *open_device(const char *name)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *named_device = NULL;
    CHECK(devices);
    for (struct ibv_device **device = devices; *device && !named_device; device++)
        if (!strcmp(ibv_get_device_name(*device), name))
            named_device = ibv_open_device(*device);
    ibv_free_device_list(devices);
    CHECK(named_device);
    return named_device;
}

/* Exchanges addresses with the other side, and makes the queue pair ready to send. */
static void connect_queue_pair(struct connection *peer, int gid_index)
{
    struct ibv_port_attr port;
    union ibv_gid gid;
    CHECK(!ibv_query_port(peer->pd->context, PORT, &port));
    CHECK(!ibv_query_gid(peer->pd->context, PORT, gid_index, &gid));
    tell(peer, peer->qp->qp_num);
    tell(peer, port.lid);
    tell(peer, be64toh(gid.global.subnet_prefix));
    tell(peer, be64toh(gid.global.interface_id));

    struct ibv_qp_attr to = {
        .port_num = PORT, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE, .path_mtu = IBV_MTU_1024,
        .timeout = 18, .retry_cnt = 7,
        .ah_attr = {.grh = {.sgid_index = gid_index, .hop_limit = 64}, .is_global = 1, .port_num = PORT}};
    to.dest_qp_num = hear(peer);
    to.ah_attr.dlid = hear(peer);
    to.ah_attr.grh.dgid.global.subnet_prefix = htobe64(hear(peer));
    to.ah_attr.grh.dgid.global.interface_id = htobe64(hear(peer));

    to.qp_state = IBV_QPS_INIT;
    CHECK(!ibv_modify_qp(peer->qp, &to,
                         IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    to.qp_state = IBV_QPS_RTR;
    CHECK(!ibv_modify_qp(peer->qp, &to,
                         IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                             IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    to.qp_state = IBV_QPS_RTS;
    CHECK(!ibv_modify_qp(peer->qp, &to,
                         IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                             IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

struct connection connection_open(enum side side, int argc, char **argv)
{
    if (argc != 5) {
        fprintf(stderr, "usage: %s DEVICE GID_INDEX RECEIVER_IPV4 TCP_PORT\n", argv[0]);
        exit(2);
    }
    struct ibv_context *device = open_device(argv[1]);
    struct connection peer = {.pd = ibv_alloc_pd(device)};
    struct ibv_cq *cq = ibv_create_cq(device, 1, NULL, NULL, 0);
    CHECK(peer.pd && cq);
    struct ibv_qp_init_attr wanted = {
        .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC,
        .cap = {.max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1}};
    peer.qp = ibv_create_qp(peer.pd, &wanted);
    CHECK(peer.qp);
    peer.socket = open_socket(side, argv[3], atoi(argv[4]));
    connect_queue_pair(&peer, atoi(argv[2]));
    return peer;
}

void rdma_write(struct connection *peer, const void *from, uint32_t lkey, uint64_t to, uint32_t rkey)
{
    struct ibv_sge piece = {.addr = (uintptr_t)from, .length = LENGTH, .lkey = lkey};
    struct ibv_send_wr *refused, request = {
        .sg_list = &piece, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
        .send_flags = IBV_SEND_SIGNALED, .wr.rdma = {.remote_addr = to, .rkey = rkey}};
    struct ibv_wc completion;
    int count;
    CHECK(!ibv_post_send(peer->qp, &request, &refused));
    while ((count = ibv_poll_cq(peer->qp->send_cq, 1, &completion)) == 0) {
    }
    CHECK(count == 1 && completion.status == IBV_WC_SUCCESS);
}

void connection_close(struct connection *peer)
{
    struct ibv_context *device = peer->pd->context;
    struct ibv_cq *cq = peer->qp->send_cq;
    CHECK(!ibv_destroy_qp(peer->qp) && !ibv_destroy_cq(cq));
    CHECK(!ibv_dealloc_pd(peer->pd) && !ibv_close_device(device) && !close(peer->socket));
}
