/* The default monitor beside the registration cache of libfabric's verbs provider. It needs a device. */
#include "monitored.h"

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>

static struct fid_domain *open_domain(void)
{
    struct fi_info *hints = fi_allocinfo(), *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    hints->caps = FI_MSG | FI_RMA;
    hints->ep_attr->type = FI_EP_MSG;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->fabric_attr->prov_name = strdup("verbs");
    CHECK(!fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
    CHECK(!fi_fabric(info->fabric_attr, &fabric, NULL) && !fi_domain(fabric, info, &domain, NULL));
    return domain;
}

static uint64_t their_key(struct fid_domain *domain, void *buffer)
{
    struct fid_mr *region;
    CHECK(!fi_mr_reg(domain, buffer, LENGTH, FI_REMOTE_WRITE, 0, 0, 0, &region, NULL));
    uint64_t key = fi_mr_key(region);
    CHECK(!fi_close(&region->fid));
    return key;
}

/* usage: libfabric pindown|libfabric, which names the one that starts first */
int main(int argc, char **argv)
{
    pindown *context;
    CHECK(argc == 2);
    struct fid_domain *domain = strcmp(argv[1], "libfabric") ? NULL : open_domain();
    CHECK(!pindown_open(NULL, &counting, &context));
    is_monitored(context);
    domain = domain ? domain : open_domain();
    is_monitored(context);

    /* Both cache one buffer, and both hear when it goes. */
    char *buffer = memset(fresh(NULL), 1, LENGTH);
    pindown_lease lease;
    CHECK(!pindown_pin(context, buffer, LENGTH, 0, &lease));
    pindown_unpin(context, &lease);
    uint64_t old = their_key(domain, buffer);
    CHECK(their_key(domain, buffer) == old && !munmap(buffer, LENGTH));
    CHECK(their_key(domain, memset(fresh(buffer), 1, LENGTH)) != old);
    CHECK(pindown_lookup(context, buffer, LENGTH, 0, &lease) == ENOENT);
    CHECK(has_monitor(context, "hooks"));
    return 0;
}
