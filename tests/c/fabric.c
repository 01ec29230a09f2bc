/* A program that has its own domain of libfabric, and moves data with pindown's keys.
 * usage: fabric PROVIDER, or `fabric imitation` for the modes that no provider here has. */
#include "check.h"

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>

/* What hal/src/registrar/fabric/sys.rs takes the ABI to be. */
#define AT(type, field, offset) _Static_assert(offsetof(struct type, field) == offset, #field)
AT(fi_info, ep_attr, 88); AT(fi_info, fabric_attr, 104); AT(fi_ep_attr, max_msg_size, 16);
AT(fi_domain_attr, threading, 16); AT(fi_domain_attr, mr_mode, 36);
AT(fi_fabric_attr, prov_name, 16); AT(fid_domain, mr, 32); AT(fid_mr, key, 32); AT(fid_ep, rma, 48);
AT(fi_ops_rma, writemsg, 48); AT(fi_ops_cq, readerr, 24); AT(fi_cq_err_entry, err, 56); AT(fi_cq_attr, format, 16);
_Static_assert(sizeof(struct fi_av_attr) == 48 && sizeof(struct fi_cq_attr) == 40 && sizeof(struct fi_cq_err_entry) <= 88, "sizes");
_Static_assert(FI_CLASS_DOMAIN == 2 && FI_ENABLE == 6 && FI_ENOKEY == 266 && FI_EAVAIL == 259, "numbers");

static struct fi_info *info;
static struct fid_domain *domain;
static struct fid_ep *endpoints[2];
static struct fid_cq *queue;
static fi_addr_t receiver;
static pindown *context;

static void connect_to_self(const char *provider)
{
    struct fi_info *hints = fi_allocinfo();
    struct fi_av_attr table = {0};
    struct fi_cq_attr completions = {.format = FI_CQ_FORMAT_CONTEXT};
    struct fid_fabric *fabric;
    struct fid_av *addresses;
    hints->caps = FI_RMA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->fabric_attr->prov_name = strdup(provider);
    CHECK(!fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info) && !fi_fabric(info->fabric_attr, &fabric, NULL));
    CHECK(!fi_domain(fabric, info, &domain, NULL) && !fi_av_open(domain, &table, &addresses, NULL));
    CHECK(!fi_cq_open(domain, &completions, &queue, NULL));
    for (int index = 0; index < 2; index++) {
        char name[256];
        size_t length = sizeof name;
        CHECK(!fi_endpoint(domain, info, &endpoints[index], NULL) && !fi_ep_bind(endpoints[index], &addresses->fid, 0));
        CHECK(!fi_ep_bind(endpoints[index], &queue->fid, FI_TRANSMIT | FI_RECV) && !fi_enable(endpoints[index]));
        CHECK(!fi_getname(&endpoints[index]->fid, name, &length) && fi_av_insert(addresses, name, 1, &receiver, 0, NULL) == 1);
    }
}

static void write_to(char *from, size_t length, uint64_t address, uint64_t key)
{
    pindown_lease source;
    CHECK(!pindown_pin(context, from, length, 0, &source));
    void *descriptor = (void *)(uintptr_t)source.keys.lkey;
    CHECK(descriptor == fi_mr_desc(source.keys.handle) && source.keys.rkey == fi_mr_key(source.keys.handle));
    struct iovec local = {from, length};
    struct fi_rma_iov remote = {address, length, key};
    struct fi_msg_rma message = {&local, &descriptor, 1, receiver, &remote, 1, NULL, 0};
    struct fi_cq_entry entry;
    ssize_t code;
    while ((code = fi_writemsg(endpoints[0], &message, FI_COMPLETION | FI_DELIVERY_COMPLETE)) == -FI_EAGAIN)
        fi_cq_read(queue, NULL, 0);
    CHECK(!code);
    while ((code = fi_cq_read(queue, &entry, 1)) == -FI_EAGAIN) {
    }
    CHECK(code == 1);
    pindown_unpin(context, &source);
}

static void receive(int (*start)(pindown *, const void *, size_t, uint32_t, pindown_transfer **), char *from)
{
    char *to = fresh(NULL);
    pindown_transfer *transfer;
    pindown_piece piece;
    CHECK(!start(context, to + 5000, LENGTH - 5000, PINDOWN_REMOTE_WRITE, &transfer));
    while (!pindown_transfer_next(transfer, &piece, sizeof piece) && piece.length) {
        write_to(from + piece.offset, piece.length, piece.remote_address, piece.keys.rkey);
        CHECK(!pindown_transfer_complete(transfer, piece.offset));
    }
    CHECK(pindown_transfer_end(transfer) == LENGTH - 5000 && !to[4999] && !memcmp(to + 5000, from, LENGTH - 5000));
}

static void move_data(const char *provider)
{
    connect_to_self(provider);
    pindown_rail rail = {.fabric_domain = domain, .fabric_info = info};
    CHECK(!pindown_open_rails("fragment_size=16k", &rail, 1, sizeof rail, &context));
    char *from = fresh(NULL);
    for (int index = 0; index < LENGTH; index++)
        from[index] = (char)(index % 251 + 1);
    receive(pindown_route, from);
    receive(pindown_pipeline, from);

    pindown_symmetric *heap;
    pindown_target target;
    void *first, *second;
    CHECK(!pindown_symmetric_open_node("symmetric_size=1m,symmetric_backend=sysv", 0, 0, &heap) && !pindown_symmetric_register(heap, context));
    CHECK(!pindown_symmetric_allocate(heap, LENGTH, 0, &first) && !pindown_symmetric_allocate(heap, LENGTH, 0, &second));
    CHECK(!pindown_symmetric_translate(heap, second, LENGTH, 0, &target, sizeof target));
    write_to(from, LENGTH, target.address, target.rkeys[0]);
    CHECK(!memcmp(second, from, LENGTH) && !pindown_symmetric_close(heap) && !pindown_close(context));
    printf("%s: every byte arrived, by %s\n", info->fabric_attr->prov_name, target.address < 1 << 20 ? "offset" : "address");
}

/* A provider like cxi: the caller's keys, of which the first few are taken, and regions that have to be bound. */
static int taken = 3, bound, enabled, closed, refuses;

static int on_close(struct fid *region) { return free(region), closed++, 0; }
static int on_bind(struct fid *region, struct fid *to, uint64_t flags) { return (void)region, bound += !flags && to == &endpoints[0]->fid, 0; }
static int on_control(struct fid *region, int command, void *argument) { return (void)region, enabled += !argument && command == FI_ENABLE, -refuses; }

static int on_reg(struct fid *owner, const void *address, size_t length, uint64_t access, uint64_t offset,
                  uint64_t key, uint64_t flags, struct fid_mr **out, void *user)
{
    static struct fi_ops operations = {.close = on_close, .bind = on_bind, .control = on_control};
    CHECK(owner == &domain->fid && address && length == LENGTH && !offset && !flags && !user);
    CHECK(access == (FI_SEND | FI_WRITE | FI_REMOTE_READ));
    if (taken && taken--)
        return -FI_ENOKEY;
    *out = malloc(sizeof **out);
    **out = (struct fid_mr){.fid.ops = &operations, .key = key};
    return 0;
}

static void imitate(void)
{
    static struct fi_ops_mr regions = {.reg = on_reg};
    static struct fid_domain own = {.fid.fclass = FI_CLASS_DOMAIN, .mr = &regions};
    static struct fid_ep endpoint;
    pindown_lease lease;
    domain = &own, endpoints[0] = &endpoint, info = fi_allocinfo();
    *info->domain_attr = (struct fi_domain_attr){.mr_mode = FI_MR_ENDPOINT | FI_MR_ALLOCATED, .mr_key_size = 2};
    pindown_rail rail = {.fabric_domain = (struct fid_domain *)&endpoint, .fabric_info = info};
    CHECK(pindown_open_rails(NULL, &rail, 1, sizeof rail, &context) == EINVAL && strstr(pindown_last_error(), "no domain"));
    rail.fabric_domain = domain;
    CHECK(pindown_open_rails(NULL, &rail, 1, sizeof rail, &context) == EINVAL && strstr(pindown_last_error(), "FI_MR_ENDPOINT"));
    rail.fabric_endpoint = &endpoint;
    CHECK(!pindown_open_rails(NULL, &rail, 1, sizeof rail, &context));
    char fallbacks[1024];
    CHECK(!pindown_fallbacks(context, fallbacks, sizeof fallbacks) && strstr(fallbacks, "FI_MR_CACHE_MAX_COUNT=0"));
    CHECK(!pindown_pin(context, fresh(NULL), LENGTH, PINDOWN_REMOTE_READ, &lease));
    CHECK(!taken && bound == 1 && enabled == 1 && lease.keys.rkey >> 15 == 1);
    pindown_unpin(context, &lease);
    refuses = EACCES;
    CHECK(pindown_pin(context, fresh(NULL), LENGTH, PINDOWN_REMOTE_READ, &lease) == EACCES && closed == 1);
    CHECK(!pindown_close(context) && closed == 2);

    pindown_symmetric *heap;
    *info->domain_attr = (struct fi_domain_attr){.mr_mode = FI_MR_RAW, .mr_key_size = 16};
    CHECK(!pindown_open_rails(NULL, &rail, 1, sizeof rail, &context));
    CHECK(!pindown_symmetric_open_node("symmetric_size=1m,symmetric_backend=sysv", 0, 0, &heap));
    CHECK(pindown_symmetric_register(heap, context) == EINVAL && strstr(pindown_last_error(), "64 bits"));
}

int main(int argc, char **argv)
{
    (void)counting;
    CHECK(argc == 2);
    strcmp(argv[1], "imitation") ? move_data(argv[1]) : imitate();
    return 0;
}
