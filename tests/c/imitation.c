/* Preloaded, it makes Soft-RoCE answer as the driver that TEST_DRIVER names: efa, mana, bnxt_re, iwarp,
 * xdr, grh, roce_v1 for a port that lists such an address first, or mlx5 for its implicit regions. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#undef ibv_query_port
#define REAL(name) ((__typeof__(name) *)dlvsym(RTLD_NEXT, #name, "IBVERBS_1.1"))

static int is(const char *driver)
{
    const char *chosen = getenv("TEST_DRIVER");
    return chosen && !strcmp(chosen, driver);
}

static void *refuse(int code)
{
    errno = code;
    return NULL;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *address, size_t length, uint64_t iova,
                                unsigned access)
{
    if ((is("efa") || is("mana")) && access & IBV_ACCESS_REMOTE_ATOMIC)
        return refuse(is("efa") ? EOPNOTSUPP : EINVAL);
    __typeof__(ibv_reg_mr_iova2) *real = dlsym(RTLD_NEXT, "ibv_reg_mr_iova2");
    /* Soft-RoCE has no implicit region, so a page of its own stands in. */
    static char page[4096] __attribute__((aligned(4096)));
    if (is("mlx5") && !address && length == SIZE_MAX && access & IBV_ACCESS_ON_DEMAND)
        return real(domain, page, sizeof page, (uint64_t)page, access);
    struct ibv_mr *region = real(domain, address, length, iova, access);
    return !region && errno == ENOMEM && is("bnxt_re") ? refuse(EFAULT) : region;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device)
{
    int code = REAL(ibv_query_device)(context, device);
    if (is("efa"))
        device->atomic_cap = IBV_ATOMIC_NONE;
    return code;
}

int ibv_query_port(struct ibv_context *context, uint8_t number, struct _compat_ibv_port_attr *result)
{
    int code = REAL(ibv_query_port)(context, number, result);
    struct ibv_port_attr *port = (struct ibv_port_attr *)result;
    if (is("efa"))
        port->max_msg_sz = 8928;
    if (is("xdr"))
        port->active_speed = 128, port->active_width = 2;
    if (is("grh"))
        port->link_layer = IBV_LINK_LAYER_INFINIBAND, port->flags |= IBV_QPF_GRH_REQUIRED;
    return code;
}

/* Soft-RoCE refuses a path from this address, which it does not have. */
int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index, struct ibv_gid_entry *entry,
                      uint32_t flags, size_t size)
{
    __typeof__(_ibv_query_gid_ex) *real = dlsym(RTLD_NEXT, "_ibv_query_gid_ex");
    int code = real(context, port, index, entry, flags, size);
    if (is("roce_v1") && !index)
        *entry = (struct ibv_gid_entry){.gid.raw = {[10] = 255, 255, 192, 0, 2, 1}, .gid_type = IBV_GID_TYPE_ROCE_V1};
    return code;
}

static int (*extended_query)(struct ibv_context *, uint8_t, struct ibv_port_attr *, size_t);

/* Older headers lack active_speed_ex, which follows port_cap_flags2. */
static int query_xdr(struct ibv_context *context, uint8_t number, struct ibv_port_attr *port, size_t size)
{
    const size_t offset = (offsetof(struct ibv_port_attr, port_cap_flags2) + 2 + 3) & ~(size_t)3;
    const uint32_t xdr = 256;
    int code = extended_query(context, number, port, size);
    if (size >= offset + sizeof xdr)
        memcpy((char *)port + offset, &xdr, sizeof xdr);
    return code;
}

static int (*query_device)(struct ibv_context *, const struct ibv_query_device_ex_input *,
                           struct ibv_device_attr_ex *, size_t);

static int query_implicit(struct ibv_context *context, const struct ibv_query_device_ex_input *input,
                          struct ibv_device_attr_ex *device, size_t size)
{
    int code = query_device(context, input, device, size);
    device->odp_caps.general_caps |= IBV_ODP_SUPPORT_IMPLICIT;
    return code;
}

/* It shows what was asked in the environment. */
static int note_prefetch(struct ibv_pd *domain, enum ibv_advise_mr_advice advice, uint32_t flags,
                         struct ibv_sge *ranges, uint32_t count)
{
    char text[64];
    (void)domain, (void)flags, (void)count;
    snprintf(text, sizeof text, "%u for %s", ranges->length,
             advice == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE ? "writing" : "reading");
    return setenv("TEST_PREFETCHED", text, 1);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct ibv_context *context = REAL(ibv_open_device)(device);
    if (context && is("iwarp"))
        device->transport_type = IBV_TRANSPORT_IWARP;
    if (context && is("xdr")) {
        extended_query = verbs_get_ctx(context)->query_port;
        verbs_get_ctx(context)->query_port = query_xdr;
    }
    if (context && is("mlx5")) {
        query_device = verbs_get_ctx(context)->query_device_ex;
        verbs_get_ctx(context)->query_device_ex = query_implicit;
        verbs_get_ctx(context)->advise_mr = note_prefetch;
    }
    return context;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *wanted)
{
    return is("efa") ? refuse(EOPNOTSUPP) : REAL(ibv_create_qp)(domain, wanted);
}
