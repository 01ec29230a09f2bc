/* Peers `ompi` and `ompi-pindown`: Open MPI's rcache interface, with grdma or our component behind it.
 * Thread support is off, which is grdma's faster mode, unless the workload has two threads. */
#include "opal_config.h"

#include "cache_workloads.h"

#include "opal/mca/rcache/base/base.h"
#include "opal/runtime/opal.h"
#include "opal/runtime/opal_params.h"

static mca_rcache_base_module_t *cache;
static size_t limit;

/* grdma has no entry limit: it evicts when the device refuses a registration. */
static int on_register(void *data, void *base, size_t size, mca_rcache_base_registration_t *entry)
{
    if (registrations - deregistrations >= limit)
        return OPAL_ERR_OUT_OF_RESOURCE;
    registrations++;
    return OPAL_SUCCESS;
}

static int on_deregister(void *data, mca_rcache_base_registration_t *entry)
{
    deregistrations++;
    return OPAL_SUCCESS;
}

static void cache_open(size_t max_regions)
{
    static mca_rcache_base_resources_t resources = {
        .cache_name = "bench",
        .sizeof_reg = sizeof(mca_rcache_base_registration_t),
        .register_mem = on_register,
        .deregister_mem = on_deregister,
    };
    limit = max_regions;
    setenv("OMPI_MCA_rcache", peer_is("ompi") ? "grdma" : "pindown", 1);
    REQUIRE(opal_init(NULL, NULL) == OPAL_SUCCESS);
    opal_set_using_threads(strstr(workload, "_2"));
    opal_leave_pinned = 1;
    REQUIRE(mca_base_framework_open(&opal_rcache_base_framework, 0) == OPAL_SUCCESS);
    cache = mca_rcache_base_module_create("grdma", NULL, &resources);
    REQUIRE(cache);
}

static inline void *cache_get(void *address, size_t length, size_t place)
{
    mca_rcache_base_registration_t *entry;
    REQUIRE(cache->rcache_register(cache, address, length, 0, MCA_RCACHE_ACCESS_ANY, &entry) ==
            OPAL_SUCCESS);
    return entry;
}

static inline void cache_put(void *handle) { cache->rcache_deregister(cache, handle); }
