/* Peers `ofi-memhooks` and `ofi-uffd`: libfabric's MR cache under each memory monitor.
 *
 * The cache has no installed header, but the static library exports it. The objects
 * below are opaque except for the few offsets this file needs, which hold for
 * libfabric 1.17 on x86-64 only. No provider is started. */
#include "cache_workloads.h"

#include <rdma/fabric.h>
#include <sys/uio.h>

#if FI_MAJOR_VERSION != 1 || FI_MINOR_VERSION != 17 || !defined(__x86_64__)
#error "the offsets in this file are for libfabric 1.17 on x86-64"
#endif

static struct {
    _Alignas(64) char opaque[0x170];
    int (*on_register)(void *cache, void *entry);
    void (*on_deregister)(void *cache, void *entry);
} cache;

/* The zeroed tail selects host memory. */
struct query {
    struct iovec range;
    char opaque[0x58];
};

void fi_param_init(void);
void fi_log_init(void);
void ofi_mem_init(void);
void ofi_monitors_init(void);
int ofi_mr_cache_init(void *domain, void **monitors, void *cache);
int ofi_mr_cache_search(void *cache, const struct query *query, void **entry);
void ofi_mr_cache_delete(void *cache, void *entry);
extern void *default_monitor;

static int on_register(void *owner, void *entry)
{
    registrations++;
    return 0;
}

static void on_deregister(void *owner, void *entry) { deregistrations++; }

static void cache_open(size_t max_regions)
{
    static _Alignas(64) char domain[1024]; /* only its reference count is used */
    char count[32];
    snprintf(count, sizeof count, "%zu", max_regions);
    setenv("FI_MR_CACHE_MAX_COUNT", count, 1);
    setenv("FI_MR_CACHE_MAX_SIZE", "1099511627776", 1);
    setenv("FI_MR_CACHE_MONITOR", peer_is("ofi-uffd") ? "userfaultfd" : "memhooks", 1);
    fi_param_init();
    fi_log_init();
    ofi_mem_init();
    ofi_monitors_init();

    void *monitors[16] = {default_monitor};
    cache.on_register = on_register;
    cache.on_deregister = on_deregister;
    REQUIRE(default_monitor && ofi_mr_cache_init(domain, monitors, &cache) == 0);
}

static inline void *cache_get(void *address, size_t length, size_t place)
{
    static _Thread_local struct query query;
    void *entry;
    query.range = (struct iovec){address, length};
    REQUIRE(ofi_mr_cache_search(&cache, &query, &entry) == 0);
    return entry;
}

static inline void cache_put(void *handle) { ofi_mr_cache_delete(&cache, handle); }
