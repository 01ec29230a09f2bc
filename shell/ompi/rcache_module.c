/* One transport's cache: Open MPI's calls become pindown's, and pindown's registrar is the transport. */
#include "components.h"

#include <errno.h>
#include <stdlib.h>

#include "opal/align.h"
#include "opal/util/output.h"
#include "opal/util/sys_limits.h"
#if OPAL_MAJOR_VERSION >= 5
#include "opal/mca/accelerator/accelerator.h"
#endif

typedef mca_rcache_base_registration_t registration_t;

_Static_assert(MCA_RCACHE_ACCESS_LOCAL_WRITE == PINDOWN_LOCAL_WRITE &&
                   MCA_RCACHE_ACCESS_REMOTE_READ == PINDOWN_REMOTE_READ &&
                   MCA_RCACHE_ACCESS_REMOTE_WRITE == PINDOWN_REMOTE_WRITE &&
                   MCA_RCACHE_ACCESS_REMOTE_ATOMIC == PINDOWN_ATOMIC,
               "the rights are the same bits");

/* The request that this thread is serving, if it has flags, for the registration that a miss makes. */
static _Thread_local struct request {
    uint32_t flags;
    uint64_t buffer_id;
} request;

/* A registration that the transport has not been given yet. */
#define DORMANT MCA_RCACHE_FLAGS_INVALID

static registration_t *describe(rail_t *rail, void *base, size_t size, uint32_t flags, int32_t access)
{
    registration_t *made = NULL;
    if (posix_memalign((void **)&made, 64, rail->transport.sizeof_reg))
        return NULL;
    memset(made, 0, rail->transport.sizeof_reg);
    OBJ_CONSTRUCT(made, mca_rcache_base_registration_t);
    made->rcache = &rail->super;
    made->base = base;
    made->bound = made->base + size - 1;
    made->flags = flags;
    made->access_flags = access;
#if OPAL_MAJOR_VERSION >= 5
    made->gpu_bufID = request.buffer_id;
#endif
    /* Only a persistent one keeps count. pindown does that for the others. */
    made->ref_count = !(flags & MCA_RCACHE_FLAGS_PERSIST);
    return made;
}

static int hand_over(rail_t *rail, registration_t *made)
{
    int code = rail->transport.register_mem(rail->transport.reg_data, made->base, made->bound - made->base + 1, made);
    if (code == OPAL_SUCCESS) {
        pthread_mutex_lock(&rail->listing);
        opal_list_append(&rail->registrations, &made->super.super);
        pthread_mutex_unlock(&rail->listing);
    }
    return code;
}

static int create(rail_t *rail, void *base, size_t size, uint32_t flags, int32_t access, registration_t **out)
{
    registration_t *made = describe(rail, base, size, flags, access);
    int code = !made ? OPAL_ERR_OUT_OF_RESOURCE : flags & DORMANT ? OPAL_SUCCESS : hand_over(rail, made);
    if (code == OPAL_SUCCESS)
        *out = made;
    else
        free(made);
    return code;
}

/* Returns whether the transport now has a registration that was dormant. */
static bool wake(rail_t *rail, registration_t *registration)
{
    static pthread_mutex_t waking = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&waking);
    bool is_awake = !(registration->flags & DORMANT) || hand_over(rail, registration) == OPAL_SUCCESS;
    /* Release: pairs with `get`. */
    if (is_awake)
        __atomic_and_fetch(&registration->flags, ~DORMANT, __ATOMIC_RELEASE);
    pthread_mutex_unlock(&waking);
    return is_awake;
}

static int destroy(rail_t *rail, registration_t *registration)
{
    if (!(registration->flags & DORMANT) && __atomic_load_n(&rail->is_live, __ATOMIC_RELAXED)) {
        int code = rail->transport.deregister_mem(rail->transport.reg_data, registration);
        if (code != OPAL_SUCCESS)
            return code;
        pthread_mutex_lock(&rail->listing);
        opal_list_remove_item(&rail->registrations, &registration->super.super);
        pthread_mutex_unlock(&rail->listing);
    }
    free(registration);
    return OPAL_SUCCESS;
}

static int register_range(void *user, void *address, size_t length, uint32_t access, pindown_keys *keys)
{
    rail_t *rail = user;
    registration_t *made = NULL;
    /* The pool grows on every rail, whatever has become of its transport. */
    uint32_t flags = __atomic_load_n(&rail->is_live, __ATOMIC_RELAXED) ? request.flags : DORMANT;
    int code = create(rail, address, length, flags, access, &made);
    keys->handle = made;
    return code == OPAL_SUCCESS ? 0 : code == OPAL_ERR_OUT_OF_RESOURCE ? ENOMEM : EIO;
}

static int deregister_range(void *user, const pindown_keys *keys)
{
    return destroy(user, keys->handle) == OPAL_SUCCESS ? 0 : EIO;
}

const pindown_registrar rail_registrar = {NULL, register_range, deregister_range};

/* Leases a region. Its id is kept in the registration, where every thread stores the same. */
static inline int get(rail_t *rail, void *address, size_t size, int32_t access, uint32_t pinning, registration_t **out)
{
    pindown_region region;
    int code = pindown_region_get(rail->context, rail->number, address, size, access & MCA_RCACHE_ACCESS_ANY, pinning, &region);
    registration_t *found = *out = region.keys.handle;
    if (code)
        return code;
    /* Relaxed: whoever releases it has got it from a thread that has seen the id. */
    if (!__atomic_load_n(&found->rcache_context, __ATOMIC_RELAXED))
        __atomic_store_n(&found->rcache_context, (void *)(uintptr_t)region.id, __ATOMIC_RELAXED);
    uint32_t flags = __atomic_load_n(&found->flags, __ATOMIC_ACQUIRE);
    if (flags & DORMANT && !wake(rail, found)) {
        *out = NULL;
        pindown_region_put(rail->context, region.id);
        return ENOENT;
    }
    if (flags & MCA_RCACHE_FLAGS_PERSIST)
        opal_atomic_add_fetch_32(&found->ref_count, 1);
    return 0;
}

static int release(mca_rcache_base_module_t *module, registration_t *registration)
{
    rail_t *rail = (rail_t *)module;
    uintptr_t id = (uintptr_t)__atomic_load_n(&registration->rcache_context, __ATOMIC_RELAXED);
    if (!id)
        return destroy(rail, registration);
    /* As in grdma, a persistent registration ends with its last user. */
    bool ends = registration->flags & MCA_RCACHE_FLAGS_PERSIST && !opal_atomic_add_fetch_32(&registration->ref_count, -1);
    if (ends)
        pindown_invalidate(rail->context, registration->base, registration->bound - registration->base + 1);
    return pindown_region_put(rail->context, id) ? OPAL_ERR_BAD_PARAM : OPAL_SUCCESS;
}

static bool evict(mca_rcache_base_module_t *module)
{
    rail_t *rail = (rail_t *)module;
    return !pindown_evict(rail->context, rail->number);
}

/* Registers for one use what pindown has refused with `refusal`, since the transport has the last word. */
static int register_directly(rail_t *rail, void *address, size_t size, uint32_t flags, int32_t access,
                             int refusal, registration_t **out)
{
    static bool has_warned;
    char reason[512];
    snprintf(reason, sizeof reason, "%s", pindown_last_error());
    uintptr_t page = opal_getpagesize(), start = OPAL_DOWN_ALIGN((uintptr_t)address, page, uintptr_t);
    size_t length = OPAL_ALIGN((uintptr_t)address + size, page, uintptr_t) - start;
    int code;
    do
        code = create(rail, (void *)start, length, flags, access, out);
    while (code == OPAL_ERR_OUT_OF_RESOURCE && evict(&rail->super));
    if (code == OPAL_SUCCESS && (refusal == ENOMEM || refusal == EAGAIN) &&
        !__atomic_exchange_n(&has_warned, true, __ATOMIC_RELAXED))
        show_help("past the limits", reason);
    return code;
}

/* Does `get` for a request with flags. */
static int get_flagged(rail_t *rail, void *address, size_t size, uint32_t flags, int32_t access, registration_t **out)
{
    uint32_t pinning = flags & MCA_RCACHE_FLAGS_CACHE_BYPASS ? PINDOWN_PIN_UNCACHED
                       : flags & MCA_RCACHE_FLAGS_PERSIST    ? PINDOWN_PIN_PERSISTENT
                                                             : PINDOWN_PIN;
    /* Ending one that bypasses the cache must not invalidate what is in it. */
    request.flags = pinning == PINDOWN_PIN_UNCACHED ? flags & ~MCA_RCACHE_FLAGS_PERSIST : flags;
#if OPAL_MAJOR_VERSION >= 5
    opal_accelerator_buffer_id_t id = 0;
    if (flags & MCA_RCACHE_FLAGS_ACCELERATOR_MEM)
        opal_accelerator.get_buffer_id(MCA_ACCELERATOR_NO_DEVICE_ID, address, &id);
    request.buffer_id = id;
#endif
    int code = get(rail, address, size, access, pinning, out);
#if OPAL_MAJOR_VERSION >= 5
    /* pindown checks CUDA's memory itself. For any vendor's, a region must be of this allocation. */
    if (!code && request.buffer_id && (*out)->gpu_bufID != request.buffer_id) {
        pindown_invalidate(rail->context, address, size);
        release(&rail->super, *out);
        code = get(rail, address, size, access, pinning, out);
    }
#endif
    request = (struct request){0};
    return code;
}

static int acquire(mca_rcache_base_module_t *module, void *address, size_t size, uint32_t flags,
                   int32_t access, registration_t **out)
{
    rail_t *rail = (rail_t *)module;
    if (!__atomic_load_n(&rail->is_live, __ATOMIC_RELAXED))
        __atomic_store_n(&rail->is_live, true, __ATOMIC_RELAXED);
    int code = flags ? get_flagged(rail, address, size, flags, access, out) : get(rail, address, size, access, PINDOWN_PIN, out);
    return code ? register_directly(rail, address, size, flags, access, code, out) : OPAL_SUCCESS;
}

static int find(mca_rcache_base_module_t *module, void *address, size_t size, registration_t **out)
{
    __atomic_store_n(&((rail_t *)module)->is_live, true, __ATOMIC_RELAXED);
    int code = get((rail_t *)module, address, size, 0, PINDOWN_LOOKUP, out);
    return !code || code == ENOENT ? OPAL_SUCCESS : OPAL_ERR_BAD_PARAM;
}

static int invalidate(mca_rcache_base_module_t *module, void *address, size_t size)
{
    return pindown_invalidate(((rail_t *)module)->context, address, size) ? OPAL_ERROR : OPAL_SUCCESS;
}

/* The rail stays in its context, so this takes from the transport whatever pindown still holds. */
static void finalize(mca_rcache_base_module_t *module)
{
    rail_t *rail = (rail_t *)module;
    pindown_statistics seen;
    if (prints_statistics && !pindown_get_statistics(rail->context, rail->number, &seen, sizeof seen))
        opal_output(0, "%s pindown: %s has had %llu hits, %llu misses and %llu evictions under the monitor %s",
                    OPAL_NAME_PRINT(OPAL_PROC_MY_NAME), rail->transport.cache_name, (unsigned long long)seen.hits,
                    (unsigned long long)seen.misses, (unsigned long long)seen.evictions, seen.monitor);
    rail->is_live = false;
    for (opal_list_item_t *item; (item = opal_list_remove_first(&rail->registrations));)
        rail->transport.deregister_mem(rail->transport.reg_data, (registration_t *)item);
    free(rail->transport.cache_name);
}

void rail_init(rail_t *rail, const mca_rcache_base_resources_t *transport)
{
    rail->transport = *transport;
    rail->transport.cache_name = strdup(transport->cache_name ? transport->cache_name : "a transport");
    rail->super.rcache_register = acquire;
    rail->super.rcache_deregister = release;
    rail->super.rcache_find = find;
    rail->super.rcache_invalidate_range = invalidate;
    rail->super.rcache_finalize = finalize;
    rail->super.rcache_evict = evict;
    OBJ_CONSTRUCT(&rail->super.lock, opal_mutex_t);
    pthread_mutex_init(&rail->listing, NULL);
    OBJ_CONSTRUCT(&rail->registrations, opal_list_t);
}
