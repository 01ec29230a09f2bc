/* A registrar of the program's own. It calls libibverbs, where yours would call its own library. */
#include <assert.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <pindown.h>
#include <stdio.h>

static int register_range(void *pd, void *address, size_t length, uint32_t access, pindown_keys *keys)
{
    struct ibv_mr *mr = ibv_reg_mr(pd, address, length, pindown_access_to_verbs(access));
    if (!mr)
        return errno; /* After ENOMEM, pindown evicts a region and calls again. */
    *keys = (pindown_keys){.lkey = mr->lkey, .rkey = mr->rkey, .handle = mr};
    printf("registered\n");
    return 0;
}

static int deregister_range(void *pd, const pindown_keys *keys)
{
    (void)pd;
    printf("deregistering\n");
    return ibv_dereg_mr(keys->handle);
}

int main(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *device = devices && devices[0] ? ibv_open_device(devices[0]) : NULL;
    struct ibv_pd *pd = device ? ibv_alloc_pd(device) : NULL;
    assert(pd);

    pindown_registrar registrar = {pd, register_range, deregister_range};
    pindown *cache;
    unsigned char buffer[16 << 10] = {0};
    if (pindown_open(NULL, &registrar, &cache))
        goto failed;
    for (int use = 0; use < 3; use++) {
        pindown_lease lease;
        if (pindown_pin(cache, buffer, sizeof buffer, PINDOWN_REMOTE_WRITE, &lease))
            goto failed;
        printf("pinned\n");
        pindown_unpin(cache, &lease);
    }
    if (pindown_close(cache))
        goto failed;
    return ibv_dealloc_pd(pd);

failed:
    fprintf(stderr, "%s\n", pindown_last_error());
    return 1;
}
